# For `--arch pointrend`, which needs detectron2. In this directory: micromamba create -f environment.yml
name: fourclick
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - detectron2=*=cpu*  # on a GPU: detectron2=*=cuda*
  - pip
  - pip: ["."]
