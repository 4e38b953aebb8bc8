# conda env create -f environment.yml, from this folder. CuPy is harmless on a machine with no GPU.
name: gpumemlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cupy-core>=13.6
  - cuda-nvrtc
  - cuda-cudart-dev
  - libcufft
  - distributed>=2025.4
  - filelock
  - ipykernel
  - ipywidgets>=8.1
  - jinja2
  - jupyterlab>=4.1
  - matplotlib-base>=3.8
  - nbconvert-core
  - nvidia-ml-py
  - pandas
  - papermill>=2.6
  - pillow
  - psutil
  - pydantic>=2.10
  - pyyaml
  - rich
  - sortedcontainers
  - pip
  - pip:
      - .
