"""All that the core knows of backends: the hooks, the loading of a plugin, and the kit from which plugins are built."""
