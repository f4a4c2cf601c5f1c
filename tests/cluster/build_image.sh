#!/usr/bin/env bash
# Usage: build_image.sh FOLDER [slim]
#
# Builds the Dockerfile, and leaves the image's files at FOLDER/NAME/root and its settings in
# FOLDER/NAME/config.json. NAME is `full` or `slim`. docs/operations.md lists the variables.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p "$1"
store=$(realpath "$1") name=${2:-full}
out=$store/$name tag=policyserve-test-$name
options=(--tag "$tag" --build-arg "TORCH_INDEX=${TORCH_INDEX:-}")
[ "$name" = full ] || options+=(--target slim --build-arg 'EXTRAS=[storage]')
[ -z "${BASE_IMAGE:-}" ] || options+=(--build-arg "BASE_IMAGE=$BASE_IMAGE")
mkdir -p "$out"

with_docker() {
  docker build "${options[@]}" .
  docker image inspect --format '{{json .Config}}' "$tag" >"$out/config.json"
  container=$(docker create "$tag")
  rm -rf "$out/root" && mkdir "$out/root"
  docker export "$container" | tar -xC "$out/root"
  docker rm "$container"
}

buildah() {
  BUILDAH_ISOLATION=chroot command buildah --root "$store/layers" --runroot "$store/run" \
    --storage-driver overlay "$@"
}

# For a machine that reaches no image registry. Its pip trusts this machine's certificates.
make_base() {
  container=$(buildah from scratch)
  root=$(buildah mount "$container")
  debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root" >/dev/null
  rm "$root"/var/cache/apt/archives/*.deb
  cp /etc/ssl/certs/ca-certificates.crt "$root/etc/pip-ca.crt"
  printf '[global]\ncert = /etc/pip-ca.crt\n' >"$root/etc/pip.conf"
  buildah commit --quiet --rm "$container" debootstrap
}

with_buildah() {
  if [ "${BASE_IMAGE:-}" = localhost/debootstrap ]; then
    buildah inspect --type image debootstrap &>/dev/null || make_base
  fi
  if [ -n "${TORCH_WHEEL:-}" ]; then
    mkdir -p "$store/index/torch"
    cp --update "$TORCH_WHEEL" "$store/index/torch"
    echo "<a href=\"${TORCH_WHEEL##*/}\">${TORCH_WHEEL##*/}</a>" >"$store/index/torch/index.html"
    options+=(--volume "$store/index:/mnt:ro" --build-arg TORCH_INDEX=file:///mnt)
  fi
  buildah bud --layers "${options[@]}" .
  buildah inspect --type image "$tag" |
    python3 -c 'import json, sys; print(json.dumps(json.load(sys.stdin)["OCIv1"]["config"]))' >"$out/config.json"
  buildah rm "$tag" &>/dev/null || true
  rm -rf "$out/root"
  ln -s "$(buildah mount "$(buildah from --name "$tag" "$tag")")" "$out/root"
}

if docker info &>/dev/null; then
  with_docker
elif type -P buildah >/dev/null; then
  with_buildah
else
  echo "Building the image needs a Docker engine or buildah." >&2
  exit 1
fi
