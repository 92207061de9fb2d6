# shellcheck shell=bash
# SPDX-License-Identifier: Apache-2.0
# The harness for bash. A script sources this file, defines functions named test_*, and ends with
# `tap_main "$@"`. Each function runs in a process group of its own under `set -eu -o pipefail`,
# in an empty directory, $SCRATCH, that is unmounted and removed afterwards. It may take
# $TAP_TIMEOUT seconds. $BUILDDIR and $SRCDIR are the tops of the two trees.

SRCDIR=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
BUILDDIR=${GPUMEM_TEST_BUILDDIR:-$PWD}
TAP_TIMEOUT=60
export SRCDIR BUILDDIR

fail() {
	echo "# $*" >&2
	exit 1
}

skip() {
	echo "$*" >"$TAP_SKIP_FILE"
	exit 0
}

# need COMMAND...: skip unless they are all installed.
need() {
	local tool

	for tool; do
		command -v "$tool" >/dev/null || skip "no $tool"
	done
}

# assert_eq EXPECTED SEEN
assert_eq() {
	[[ $1 == "$2" ]] || fail "line ${BASH_LINENO[0]}: expected '$1', saw '$2'"
}

# assert_contains PART SEEN
assert_contains() {
	[[ $2 == *"$1"* ]] || fail "line ${BASH_LINENO[0]}: expected '$1' within '$2'"
}

# assert_status STATUS COMMAND...: also leaves what the command printed in $OUTPUT.
assert_status() {
	local status=0

	OUTPUT=$("${@:2}" 2>&1) || status=$?
	((status == $1)) || fail "line ${BASH_LINENO[0]}: '${*:2}' gave $status, not $1: $OUTPUT"
}

tap_clean() {
	local target

	kill -KILL -- "-$2" 2>/dev/null
	findmnt -lno TARGET | sort -r | while read -r target; do
		[[ $target/ == "$1"/* ]] || continue
		umount -fl "$target" 2>/dev/null || fusermount3 -uzq "$target"
	done
	chmod -R u+rwX "$1"
	rm -rf --one-file-system "$1"
}

# Runs case $2 as number $1. Status: 0 passed, 1 failed, 4 skipped.
tap_supervise() {
	local top pid reason status=0

	top=$(realpath "$(mktemp -d -t gpumem-test.XXXXXX)") || return 1
	chmod 755 "$top"
	mkdir "$top/scratch"
	TAP_CASE=$2 TAP_SKIP_FILE=$top/skipped SCRATCH=$top/scratch timeout -s KILL \
		$((TAP_TIMEOUT * ${GPUMEM_TEST_TIME_SCALE:-1})) bash "$0" >&2 &
	pid=$!
	trap 'tap_clean "$top" "$pid"; exit 1' HUP INT TERM
	wait "$pid" || status=$?
	reason=$(head -n 1 "$top/skipped" 2>/dev/null)
	tap_clean "$top" "$pid"
	trap - HUP INT TERM

	if ((status)); then
		echo "not ok $1 $2"
		return 1
	fi
	echo "ok $1 $2${reason:+ # SKIP $reason}"
	[[ -z $reason ]] || return 4
}

tap_main() {
	local name names=() number=0 totals=([0]=0 [1]=0 [4]=0)

	if [[ -n ${TAP_CASE-} ]]; then
		name=$TAP_CASE
		unset TAP_CASE
		set -Eeu -o pipefail
		trap 'echo "# line $LINENO: status $? from: $BASH_COMMAND" >&2' ERR
		cd "$SCRATCH"
		"test_$name"
		return
	fi

	set +e
	for name in $(compgen -A function test_); do
		# shellcheck disable=SC2053 # the name may be a pattern
		[[ ${1-} != -r || ${name#test_} == ${2-} ]] && names+=("${name#test_}")
	done
	((${#names[@]})) || fail "no case matches; -l lists them"
	if [[ ${1-} == -l ]]; then
		printf '%s\n' "${names[@]}"
		return
	fi

	printf 'TAP version 13\n1..%d\n' ${#names[@]}
	for name in "${names[@]}"; do
		tap_supervise $((++number)) "$name"
		((totals[$?]++))
	done
	echo "# Totals: pass:${totals[0]} fail:${totals[1]} xfail:0 xpass:0 skip:${totals[4]} error:0"
	return $((totals[1] ? 1 : totals[0] ? 0 : 4))
}
