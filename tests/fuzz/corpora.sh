#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# Replays each fuzz target's corpus, which has an input for every bug that it has found.
# shellcheck source=tests/tap.sh
. "$(dirname "$0")/../tap.sh"

for corpus in "$SRCDIR"/tests/fuzz/corpus/*; do
	eval "test_${corpus##*/}() { replay ${corpus##*/}; }"
done

replay() {
	cd "$SRCDIR/tests/fuzz/corpus/$1"
	assert_status 0 "$BUILDDIR/tests/fuzz/$1" ./*
}

tap_main "$@"
