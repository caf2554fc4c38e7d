# What the tests under tests/e2e need. Packages from PyPI go in a list under "- pip:".
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - numpy=2.5
  - jinja2=3.1
  - pytest=9.1
  - pytest-xdist=3
