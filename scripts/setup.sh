# shellcheck shell=bash
# What scripts/demo and scripts/test share: Debian or Ubuntu packages, CUDA, building.

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ckptfs
fetched_cuda=$cache/cuda/nvidia/cu13
cuda_packages=(nvidia-cuda-runtime==13.0.96 nvidia-{cuda-nvcc,cuda-crt,nvvm}'==13.0.88')

# shellcheck disable=SC2034 # for the scripts that source this
build_packages=(autoconf automake libtool make gcc g++ libc6-dev pkg-config fuse3 libfuse3-dev
	liburing-dev libjansson-dev libxxhash-dev libzstd-dev libdeflate-dev scdoc libcurl4-openssl-dev
	libssl-dev libexpat1-dev)

heading() {
	printf '\n== %s\n' "$*"
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
	local package missing=()
	local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=5
		-o DPkg::Lock::Timeout=600 -o Dpkg::Use-Pty=0)

	for package; do
		[[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	heading "Installing ${missing[*]}"
	# One unreachable source fails the update, though the others may have all that is needed.
	as_root "${apt[@]}" update || true
	as_root "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# fusermount3 mounts without this link but cannot unmount. A system that never booted lacks it.
link_mtab() {
	[[ -e /etc/mtab ]] || as_root ln -s ../proc/self/mounts /etc/mtab
}

# Sets CUDA_HOME to a folder with cuda.h and nvcc: the toolkit's, or else one from NVIDIA's wheels.
find_cuda() {
	for CUDA_HOME in "${CUDA_HOME:-/usr/local/cuda}" /usr "$fetched_cuda"; do
		export CUDA_HOME
		[[ -f $CUDA_HOME/include/cuda.h && -x $CUDA_HOME/bin/nvcc ]] && return
	done
	install_packages python3-pip
	heading "Fetching CUDA's headers and compiler"
	python3 -m pip install -q --root-user-action=ignore --no-deps --upgrade \
		--target "$cache/cuda" "${cuda_packages[@]}"
}

# build NAME [CONFIGURE_ARGUMENT...]: builds in build/NAME, configuring when the arguments are new.
build() {
	local folder=$root/build/$1
	shift

	[[ -x $root/configure ]] || autoreconf -i "$root" 2>&1 |
		sed '/^libtoolize:\|: installing \|build-aux.m4/d'
	mkdir -p "$folder"
	if [[ ! -f $folder/Makefile || $(cat "$folder/arguments" 2>/dev/null) != "$*" ]]; then
		[[ ! -f $folder/Makefile ]] || make -s -C "$folder" clean >/dev/null
		(cd "$folder" && ../../configure -q "$@")
		echo "$*" >"$folder/arguments"
	fi
	make -s -j"$(nproc)" -C "$folder" >/dev/null
}
