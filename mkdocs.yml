site_name: jaxsvm
site_description: Support vector machines in JAX that can be compiled, vmapped and differentiated
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: readthedocs
  highlightjs: false  # it would load from the network

nav:
  - index.md
  - differences.md
  - Guides:
      - estimators.md
      - tables.md
      - tuning.md
      - kernels.md
      - text.md
      - graphs.md
      - unsupervised.md
      - functions.md
      - formulations.md
      - primal.md
      - scaling.md
      - plots.md
      - files.md
      - deployment.md
  - Background:
      - mathematics.md
      - design.md
      - performance.md
      - accuracy.md
      - data.md
      - reference.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            force_inspection: true  # to show the values of defaults
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
