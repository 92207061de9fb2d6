#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The example, and the library as a user's build and a reader of the manual meet it.

# shellcheck source=tests/fs/mount.sh
. "$(dirname "$0")/../fs/mount.sh"

declared() {
	[[ -f $SRCDIR/include/gpumem.h ]] || skip "no sources"
	sed -n 's/^[a-z].*\b\(gpumem_[a-z_]*\)(.*/\1/p' "$SRCDIR/include/gpumem.h"
}

test_counter_counts_across_runs() {
	local counter=$BUILDDIR/examples/counter

	mount_start size=8M
	assert_eq 1 "$("$counter" "$MNT/dev0/count" 2>&1)"
	assert_eq 2 "$("$counter" "$MNT/dev0/count" 2>&1)"
	assert_eq 2 "$(od -An -tu8 "$MNT/dev0/count" | tr -d ' ')"
	assert_status 1 "$counter" "$SCRATCH/count"
	assert_contains "$SCRATCH/count: not in a gpumemfs mount" "$OUTPUT"
	mount_stop
}

test_swappable_reads_more_than_fits() {
	local name

	mount_start size=4M
	for name in a b c; do
		printf %s "$name" >"$MNT/dev0/$name"
	done
	assert_status 0 "$BUILDDIR/examples/swappable" "$MNT"/dev0/{a,b,c}
	assert_contains "dev0/a begins with 0x61" "$OUTPUT"
	assert_contains "dev0/c begins with 0x63" "$OUTPUT"
	mount_stop
}

test_every_function_is_exported_and_in_the_manual() {
	local name

	need nm
	declared >names
	grep -qx gpumem_attach names
	nm -D --defined-only "$BUILDDIR/lib/.libs/libgpumem.so" >exported
	while read -r name; do
		grep -q " $name@" exported || fail "$name is not exported"
		grep -qx ".Nm $name\( ,\)\?" "$SRCDIR"/man/*.3 || fail "$name has no manual"
	done <names
	! grep -v ' gpumem_\| GPUMEM_' exported || fail "private names are exported"
}

tap_main "$@"
