# The manual as a site. `nox -s site` builds it into site/, and `nox -s site -- serve` shows it.
site_name: lowerkit
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  /*.py
  __pycache__/
  /examples/**/*.md

theme:
  name: material
  font: false # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/root_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, core/src]

plugins:
  - search:
      separator: '[\s\-.,=()\[\]"]+' # A search for `min_sqnr` then finds `Quantize(min_sqnr=30)` too.
  - mkdocstrings:
      handlers:
        python:
          paths: [core/src]
          options:
            allow_inspection: false # The source is only read, so the site needs no torch.
            extensions: [docs/comments_as_docstrings.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "!^test_", "^__(call|getitem)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - quick-start.md
      - migrating.md
      - command-line.md
      - walkthrough.md
  - Hugging Face models:
      - tasks.md
      - generating-text.md
      - images-and-audio.md
      - chat-about-images.md
      - language-models.md
      - large-models.md
  - Your own model:
      - your-own-task.md
      - models.md
      - shapes-and-state.md
      - fallbacks.md
  - Accuracy and speed:
      - report.md
      - verification.md
      - quantization.md
      - evaluation.md
      - performance.md
      - devices.md
  - Shipping:
      - deploying.md
      - versions.md
      - tasks-in-an-app.md
  - Backends:
      - xnnpack.md
      - coreml.md
      - qnn.md
      - nxp.md
  - Reference:
      - api.md
      - benchmarks.md
      - glossary.md
      - CHANGELOG.md
  - Extending:
      - architecture.md
      - extending.md
      - adding-a-task.md
      - backends.md
      - plugin-api.md
      - CONTRIBUTING.md
