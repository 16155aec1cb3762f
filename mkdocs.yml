site_name: jaxsample
theme: readthedocs
nav:
  - index.md
  - draws.md
  - markov.md
  - programs.md
  - streams.md
  - torch.md
  - trainers.md
  - batches.md
  - estimators.md
  - devices.md
  - promises.md
  - state.md
  - benchmarks.md
  - architecture.md
  - api.md
validation:
  anchors: warn
markdown_extensions:
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
