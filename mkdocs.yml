site_name: jaxops
site_description: Channel shuffle, temporal shift and segment ops for JAX and Flax
strict: true
exclude_docs: |
  *.py
  __pycache__/
use_directory_urls: false  # so that the site also opens from a folder

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            line_length: 80
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true
            show_if_no_docstring: true
            filters: ["^(__call__|from_.*|init_cache|mask|num_rows|where)$"]
            extensions: [docs/linen_signatures.py]

nav:
  - index.md
  - Images and video:
      - channel-shuffle.md
      - temporal-shift.md
  - Segments:
      - segment-ops.md
      - messages.md
      - order.md
      - recipes.md
  - In your project:
      - layers.md
      - migration.md
      - devices.md
      - cuda.md
      - deployment.md
      - examples.md
  - Reference:
      - reference/functions.md
      - reference/layers.md
      - reference/corner-cases.md
      - benchmarks.md
      - benchmark-tables.md
      - contributing.md
