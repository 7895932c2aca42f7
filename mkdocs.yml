site_name: lastbit
site_dir: build/docs
use_directory_urls: false  # so that the pages open from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [style.css]

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
  navigation_depth: 2

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
      pygments_style: default

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is read, never imported
            extensions: ["docs/hooks.py:Docstrings"]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            members_order: alphabetical
            heading_level: 2
            show_root_members_full_path: true
            show_if_no_docstring: true
            show_bases: false
            show_source: false
            show_labels: false
            show_attribute_values: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            docstring_section_style: list

nav:
  - Overview: index.md
  - Repeat a run:
      - programs.md
      - reproducible.md
      - numpy.md
  - Find where two runs part:
      - logs.md
  - Split it any way:
      - accumulation.md
      - trainer.md
      - tensor_parallel.md
      - scale.md
  - Train in 16 bits:
      - training.md
      - optimizer_state.md
      - rounding.md
  - Check a kernel:
      - kernels.md
      - gradients.md
  - Check a port:
      - porting.md
      - optimizers.md
      - comparison.md
  - Reference:
      - commands.md
      - platforms.md
      - performance.md
      - operators.md
      - factorisations.md
      - fourier.md
      - reductions.md
      - products.md
      - functions.md
      - frameworks.md
      - devices.md
      - gpu.md
      - glossary.md
      - architecture.md
  - API reference:
      - lastbit: reference/lastbit.md
      - lastbit.math: reference/math.md
      - lastbit.testing: reference/testing.md
      - lastbit.optim: reference/optim.md
      - lastbit.torch: reference/torch.md
      - lastbit.jax: reference/jax.md
      - lastbit.keras: reference/keras.md
