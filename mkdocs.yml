site_name: curvature-jax
site_description: Exact curvature products and Hessian-free optimization for JAX
# The built site can then be opened as files, without a server.
use_directory_urls: false
hooks: [docs/hooks.py]
extra_css: [site.css]
exclude_docs: |
  hooks.py
  __pycache__/

nav:
  - Overview: index.md
  - Training:
      - When to use it: choosing.md
      - descent.md
      - migrating.md
      - algorithm.md
      - Frameworks: frameworks.md
      - Devices: devices.md
      - recurrent.md
      - Extending: extending.md
  - Residuals:
      - fitting.md
      - Sparse fits: sparse.md
      - PDEs: pdes.md
  - Curvature:
      - matrices.md
      - Models: models.md
      - spectra.md
      - forms.md
      - laplace.md
      - influence.md
      - Checking a model: check.md
  - performance.md
  - API reference:
      - api/curvature.md
      - api/likelihoods.md
      - api/preconditioners.md
      - api/optimizers.md
  - contributing.md
not_in_nav: /repository/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:HidePrivateFields"]
            filters: ["!^_"]
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
