#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# peers.py is meant for a GPU, so make sure beforehand that it works.

# shellcheck source=tests/tap.sh
. "$(dirname "$0")/../tap.sh"

test_compares_each_way_of_moving_weights() {
	local row

	assert_status 0 "$SRCDIR/tests/run-test" "$SRCDIR/tests/bench/peers.py" 16
	[[ $OUTPUT != *"# SKIP"* ]] || skip "${OUTPUT#*# SKIP }"
	for row in "from pinned memory" "model.cuda()" "stock safetensors" "acquire, from swap" \
		"checkpoint"; do
		assert_contains "$row" "$OUTPUT"
	done
}

tap_main "$@"
