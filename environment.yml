# conda env create -f environment.yml && conda activate autograd-clinic && autograd-clinic start
# binder/environment.yml is the same, less the last line.
name: autograd-clinic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - cloudpickle>=3,<4
  - filelock>=3.13
  - graphviz
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.4,<5
  - jupytext>=1.16,<2
  - matplotlib-base>=3.9,<4
  - nbgitpuller>=1.2,<2
  - nbval>=0.11,<0.12
  - numpy>=1.26,<3
  - pillow>=10
  - pooch>=1.8,<2
  - psutil>=6
  - pygraphviz>=2.0,<3
  - python-graphviz>=0.20,<1
  - scikit-learn>=1.5,<2
  - scipy>=1.13,<2
  - setuptools>=70
  - tqdm>=4.66,<5
  - pip
  - pip:
      - torchviz>=0.0.3,<0.1
      - -e .
