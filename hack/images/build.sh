# Builds images for the native node with buildah: no daemon, and no registry to pull from.
# shellcheck shell=bash
source "$ROOT/hack/images/flags.sh"

IMAGES=$CACHE/images
TEST_IMAGES=tests/cluster/images
OTHER_PYTHON=python310 # a folder of $TOOLS
DEBIAN=bookworm
BASE_PACKAGES=python3,python3-venv,ca-certificates,libstdc++6,netbase
DEBIAN_BASE=localhost/mnist-base:$DEBIAN-$(cksum <<<"$BASE_PACKAGES" | cut -d ' ' -f 1)

# In a mount namespace of its own, so that an interrupted build leaves no mount behind.
builder() {
  mkdir -p "$IMAGES/tmp"
  TMPDIR=$IMAGES/tmp unshare --mount \
    buildah --root "$IMAGES/store" --runroot "$IMAGES/run" --storage-driver overlay "$@"
}

image_from_files() { # FOLDER-OR-TAR DESTINATION [CONFIG FLAG...]
  local container
  container=$(builder from scratch) && builder add --quiet "$container" "$1" / &&
    builder config "${@:3}" "$container" && builder commit --quiet --rm "$container" "$2"
}

# Holds every pod's namespaces. As it is busybox, it also serves for quick trials.
build_pause_image() {
  [[ ! -f $IMAGES/pause.tar ]] || return 0
  local files=$IMAGES/tmp/pause applet
  rm -rf "$files" "$files.tar"
  mkdir -p "$files/bin"
  install "$(find "$TOOLS/runtime" -type f -path '*/bin/busybox')" "$files/bin/"
  for applet in $("$files/bin/busybox" --list); do
    [[ $applet == busybox ]] || ln -s busybox "$files/bin/$applet"
  done
  chmod -R a+rX "$files"
  logged build-pause image_from_files "$files" "docker-archive:$files.tar:localhost/pause:1" \
    --env PATH=/bin --cmd "sleep infinity"
  mv "$files.tar" "$IMAGES/pause.tar"
  rm -r "$files"
}

build_base_image() { # NAME
  builder inspect --type image "$1" >/dev/null 2>&1 && return
  local archive=$IMAGES/tmp/base.tar
  say "building a Debian base image"
  logged bootstrap-base unshare --mount mmdebstrap --variant=essential \
    --include="$BASE_PACKAGES" --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$DEBIAN" "$archive"
  logged build-base image_from_files "$archive" "$1"
  rm "$archive"
}

image_inputs() { # PART: one hash of all that the image is made from
  (
    cd "$ROOT" || exit
    echo "${BASE:-$DEBIAN_BASE} ${TORCH_INDEX:-} $IMAGE_TAG"
    case $1 in
      supervisor) set -- Dockerfile pyproject.toml requirements api trainer hack/images/portable_python.py ;;
      torch) set -- Dockerfile requirements/torch.txt ;;
      test-*) set -- Dockerfile requirements/torch.txt "$TEST_IMAGES" "$TOOLS/$OTHER_PYTHON/.packages" ;;
      *) set -- Dockerfile pyproject.toml requirements api "$1" ;;
    esac
    find .dockerignore "$@" \
      -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum
  ) | sha256sum
}

built_image_id() { sed 's/^sha256://' "$IMAGES/$1.id"; }

build_image() { # PART [CONTEXT [FLAG...]]
  local part=$1 context=${2:-$ROOT} base=${BASE:-$DEBIAN_BASE} inputs previous flags=("${@:3}")
  inputs=$(image_inputs "$part")
  [[ $inputs != "$(cat "$IMAGES/$part.inputs" 2>/dev/null)" ]] || return 0
  [[ -n ${BASE:-} ]] || build_base_image "$base"
  say "building the $part image (log: $LOGS/build-$part)"

  mkdir -p "$IMAGES"
  BASE=$base add_build_arguments
  add_pip_settings "$IMAGES/pip.conf"

  previous=$(built_image_id "$part" 2>/dev/null) || true
  rm -f "$IMAGES/$part.inputs"
  logged "build-$part" builder build --isolation chroot --layers --force-rm "${flags[@]}" \
    --target "$part" --tag "$(image_name "$part")" --iidfile "$IMAGES/$part.id" "$context"
  rm "$IMAGES/pip.conf"
  echo "$inputs" >"$IMAGES/$part.inputs"
  [[ $previous == "$(built_image_id "$part")" ]] || prune_images ${previous:+"$previous"}
}

# Stand-ins for users' own images. The first shares the trainer's layer of torch, so it costs little.
build_test_images() {
  local context=$ROOT/$TEST_IMAGES flags
  (lock tools && conda_tools "$OTHER_PYTHON" python=3.10 'pytorch=2.10.*=cpu_generic*' numpy)
  build_image torch
  flags=(--build-arg "TORCH_IMAGE=$(image_name torch)" --volume "$TOOLS/$OTHER_PYTHON:/mnt/python:ro")
  build_image test-frameworks "$context" "${flags[@]}"
  build_image test-python310 "$context" "${flags[@]}"
}

# Removes a replaced image with the layers that only it used, and all but the newest unnamed stages.
prune_images() { # [ID]
  local id
  for id in "$@" $(builder images --quiet --filter dangling=true | tail -n +19); do
    builder rmi "$id" >/dev/null 2>&1 || true
  done
}
