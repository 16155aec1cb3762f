site_name: jaxsample
theme: readthedocs
nav:
  - Home: index.md
  - Getting started:
      - A JAX training loop: quickstart-jax.md
      - A torch DataLoader: quickstart-torch.md
      - A Monte Carlo experiment: quickstart-monte-carlo.md
      - switching.md
      - examples.md
  - Guides:
      - draws.md
      - markov.md
      - programs.md
      - streams.md
      - torch.md
      - trainers.md
      - batches.md
      - estimators.md
      - devices.md
  - Reference:
      - promises.md
      - state.md
      - benchmarks.md
      - architecture.md
      - api.md
exclude_docs: |
  *.py
  __pycache__/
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
            extensions: [docs/estimator_signatures.py]
            heading_level: 3
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
