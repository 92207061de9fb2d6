# shellcheck shell=bash
# SPDX-License-Identifier: Apache-2.0
# For suites that install. Source it instead of tests/tap.sh, and end with `sandbox_main "$@"`.
# Each case runs as root in a sandbox of its own, where it may change anything, and where there is
# also an ordinary user, "tester". $SHARED outlasts the case, and starts with the tarball in it.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "${BASH_SOURCE[0]}")/../fs/mount.sh"

# No variable says so, since a stray one would let a case loose on the host.
in_sandbox() {
	[[ $$ == 1 && $SRCDIR == /srv ]]
}

TAP_TIMEOUT=900
SHARED=$BUILDDIR/tests/install/shared
! in_sandbox || SHARED=/srv/shared
export SHARED

# quietly COMMAND...: shows the end of its output if it fails. All of that is left in $LOG.
quietly() {
	LOG=$(mktemp)
	"$@" >"$LOG" 2>&1 && return
	tail -n 60 "$LOG" | sed 's/^/# /' >&2
	fail "line ${BASH_LINENO[0]}: '$*' failed"
}

as_tester() {
	HOME=/home/tester setpriv --reuid tester --regid tester --clear-groups "$@"
}

# Unpacks the tarball in tester's home, and goes into it.
unpack_tarball() {
	as_tester tar -xzC ~tester <"$(compgen -G "$SHARED/gpumemfs-*.tar.gz")"
	cd ~tester/gpumemfs-*/ || exit
}

# A Python of tester's own at ~tester/venv, into which pip installs its argument with no network.
pip_install() {
	python3 -c 'import pip, venv, wheel' || skip "no pip, venv or wheel"
	python3 -c 'import setuptools' || skip "no setuptools"
	as_tester python3 -m venv --without-pip --system-site-packages ~tester/venv
	CFLAGS=-O0 quietly as_tester ~tester/venv/bin/python -m pip install --no-index \
		--no-build-isolation "$1"
}

# Leaves the packages in $SHARED/packages, and what the build printed in build.log beside them.
build_packages() (
	need dpkg-buildpackage dh dh_python3
	flock 9
	[[ ! -e $SHARED/packages ]] || exit 0
	unpack_tarball
	DEB_BUILD_OPTIONS=nocheck quietly as_tester dpkg-buildpackage --no-sign
	mv "$LOG" ../build.log
	cd ..
	rm -r gpumemfs-*/
	mkdir "$SHARED/new"
	mv build.log ./*_* "$SHARED/new"
	mv "$SHARED/new" "$SHARED/packages"
) 9>"$SHARED/lock"

need_packages() {
	build_packages
	[[ -e $SHARED/packages ]] || exit 0 # it was skipped
}

install_packages() {
	need_packages
	rm -f /var/lib/man-db/auto-update # indexing every manual is slow
	quietly dpkg --install "$SHARED"/packages/{gpumemfs,libgpumem{1,-dev},python3-gpumem}_*.deb
}

# use_mount DIR COUNTER.C PYTHON: tester copies files in, and attaches them from C and from Python.
use_mount() {
	local files flags

	files=$(as_tester mktemp -d -p "$1/dev0")
	read -ra flags < <(pkg-config --cflags --libs gpumem)
	cd ~tester || exit
	as_tester cc "$2" "${flags[@]}" -o counter
	as_tester python3 -c 'import sys; open("count", "wb").write((41).to_bytes(8, sys.byteorder))'
	as_tester sh -c 'head -c 5M /dev/urandom >weights'
	as_tester cp count weights "$files"

	assert_eq 42 "$(as_tester ./counter "$files/count")"
	assert_eq 42 "$(as_tester od -An -tu8 "$files/count" | tr -d ' ')"
	as_tester "$3" -c 'import gpumem, sys; sys.stdout.buffer.write(gpumem.attach(sys.argv[1]).read())' \
		"$files/weights" | cmp - weights
	assert_contains weights "$(as_tester gpumem ls "$files")"
	# shellcheck disable=SC2016 # for the other shell
	assert_contains libgpumem-run.so \
		"$(GPUMEM_ROOT=$1 as_tester gpumem run -- sh -c 'cat /proc/$$/maps')"
	as_tester rm -r "$files"
}

sandbox_main() {
	if in_sandbox; then
		useradd --create-home --no-log-init --user-group tester || exit
	elif [[ -n ${TAP_CASE-} ]]; then
		[[ -d $SHARED ]] || fail "there is no tarball; run make check-install"
		[[ -w /dev/fuse ]] || skip "no FUSE: cannot open /dev/fuse"
		unshare --mount true 2>/dev/null || skip "no namespaces: they take root"
		exec unshare --mount --pid --net --ipc --kill-child \
			"$SRCDIR/tests/install/sandbox" "${0##*/}"
	fi
	tap_main "$@"
}
