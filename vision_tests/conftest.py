import os
import tempfile

# Ultralytics would otherwise report its use, install packages, and write its settings into the user's home.
_SETTINGS = tempfile.TemporaryDirectory(prefix="ultralytics-")
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)
