#!/usr/bin/env bash
# Usage: run.sh PYTEST [ARGUMENT...]
#
# Builds the images, and then runs the tests in a network of their own with no route out. Every
# mount and process ends with this script.
set -euo pipefail
cd "$(dirname "$0")/../.."
export POLICYSERVE_TEST_IMAGES=$PWD/.tools/images
IMAGES=${IMAGES-slim full}

if [ -z "${OWN_MOUNTS:-}" ]; then
  [ "$(id -u)" = 0 ] || { echo "The cluster test needs root, to make its hosts." >&2; exit 1; }
  needed="bwrap ip setpriv unshare weed"
  [ "$IMAGES" = slim ] || needed+=" kubectl openssl redis-server"
  for program in $needed; do
    type -P "$program" >/dev/null || { echo "The cluster test needs $program on PATH." >&2; exit 1; }
  done
  OWN_MOUNTS=1 exec unshare --mount tests/cluster/run.sh "$@"
fi

mkdir -p "$POLICYSERVE_TEST_IMAGES"
files=()
for image in $IMAGES; do
  log=$POLICYSERVE_TEST_IMAGES/$image.log
  echo "Building the $image image. See $log."
  tests/cluster/build_image.sh "$POLICYSERVE_TEST_IMAGES" "$image" &>"$log" || { tail -n 30 "$log"; exit 1; }
  files+=("tests/cluster/test_${image}_image.py")
done

ulimit -n "$(ulimit -Hn)"
exec unshare --net --pid --fork --kill-child --mount-proc \
  "$@" --confcutdir tests/cluster -o 'pythonpath=tests loadtests' "${files[@]}"
