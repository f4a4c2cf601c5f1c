#!/usr/bin/env bash
# Usage: make_environments.sh FOLDER [RAY...]
#
# Builds training environments as their owners would have them, one for each release of Ray, in
# FOLDER/ray-RAY. None holds onnx or tf2onnx. Old Pythons and their torch come from conda-forge,
# which needs micromamba.
set -euo pipefail
folder=$1
shift
[ $# -gt 0 ] || set -- 1.3 1.13 2.9 2.44

conda() { micromamba create --yes --prefix "$prefix" --channel conda-forge pip "$@"; }
venv() { "${PYTHON:-python3.11}" -m venv "$prefix" && add torch==2.13.0; }
add() { "$prefix/bin/python" -m pip install --quiet --prefer-binary "$@"; }

for ray in "$@"; do
  prefix=$folder/ray-$ray
  [ ! -e "$prefix/.built" ] || continue
  case $ray in
    1.3)
      conda python=3.7 'pytorch=1.8.0=cpu*' 'numpy=1.19' 'setuptools<60' 'wheel<0.38'
      add 'ray[rllib]==1.3.0' gym==0.18.3 tensorflow-cpu==2.4.4 'protobuf<3.21' 'aiohttp<3.8' \
        'aioredis<2' 'redis<4' 'opencv-python-headless<4.4' 'importlib-metadata<5'
      ;;
    1.13)
      conda python=3.9 'pytorch=1.12.1=cpu*' 'numpy=1.22' 'setuptools<60' 'wheel<0.38' 'pip<24'
      add 'ray[rllib]==1.13.0' gym==0.21.0 tensorflow-cpu==2.9.3 'protobuf<3.20' 'numpy<1.23'
      ;;
    2.9)
      venv
      add 'ray[rllib]==2.9.3' tensorflow-cpu==2.15.1 tensorflow-probability==0.23.0 numpy==1.26.4 \
        pyarrow==14.0.2 pandas==2.1.4
      # This Ray imports pkg_resources, which the setuptools that torch asks for lacks.
      add --no-warn-conflicts setuptools==69.5.1
      ;;
    2.44)
      venv
      add 'ray[rllib]==2.44.1' 'pyarrow<21' 'pandas<3'
      ;;
    *) echo "There is no recipe for Ray $ray." >&2 && exit 2 ;;
  esac
  touch "$prefix/.built"
done
