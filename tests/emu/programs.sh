#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# A program whose memory comes from the driver shares the emulated GPU with the mount.
# shellcheck disable=SC2016 # the program's own shell expands its commands

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/../fs/mount.sh"

export GPUMEM=$BUILDDIR/tools/gpumem
MIB=1048576

start() {
	[[ -z ${GPUMEM_TEST_SANITIZER-} ]] || skip "a sanitizer must be the first library loaded"
	mount_start emu_memory=64M,headroom=0
}

# It gets the mount's emulated GPU, but not the library that would make room for it.
program() {
	"$GPUMEM" run -- env -u LD_PRELOAD "$BUILDDIR/tests/run/program" link "$@"
}

test_eviction_makes_room_that_a_program_can_use() {
	start
	head -c 40M /dev/urandom >cold
	cp cold "$MNT/dev0/cold"
	assert_status 0 program try=$((32 * MIB)) 'sh=$GPUMEM evict --free 32M dev0 >/dev/null' \
		try=$((32 * MIB))
	assert_eq "2 0" "$(xargs <<<"$OUTPUT")"
	cmp cold "$MNT/dev0/cold"
	mount_stop
}

test_the_mount_sees_a_program_come_and_go() {
	start
	assert_status 0 program alloc=$((24 * MIB)) 'sh=grep ^free_bytes $GPUMEM_ROOT/sys/dev0/memory' \
		'sh=$GPUMEM who --raw --bytes -no command,size'
	assert_eq "free_bytes $((40 * MIB)) program $((24 * MIB))" "$(xargs <<<"$OUTPUT")"
	eventually grep -qx "free_bytes $((64 * MIB))" "$MNT/sys/dev0/memory"
	mount_stop
}

tap_main "$@"
