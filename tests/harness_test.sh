#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
# The three harnesses must report every kind of failure, or no other test means anything.
# shellcheck source=tests/tap.sh
. "$(dirname "$0")/tap.sh"

sample=$BUILDDIR/tests/harness_sample

test_c_passes() {
	assert_status 0 "$sample" -r passes
	assert_contains $'1..1\nok 1 passes\n# Totals: pass:1 fail:0' "$OUTPUT"
	assert_status 2 "$sample" -r absent
}

test_c_expect_goes_on() {
	assert_status 1 "$sample" -r expects
	assert_contains 'expected 1 (1) == 1 + 1 (2)' "$OUTPUT"
	assert_contains 'handler ran' "$OUTPUT"
	assert_contains 'expected "a" == "(null)"' "$OUTPUT"
	assert_contains 'byte 2 of 3' "$OUTPUT"
}

test_c_assert_stops_and_tears_down() {
	assert_status 0 "$sample" -r box.one.holds_one
	assert_status 1 "$sample" -r box.two.holds_one
	assert_contains 'tore down 2' "$OUTPUT"
	[[ $OUTPUT != *'went on'* ]]
}

test_c_skips() {
	assert_status 4 "$sample" -r skips
	assert_contains 'ok 1 skips # SKIP no luck' "$OUTPUT"
	assert_status 0 "$SRCDIR/tests/run-test" "$sample" -r skips
}

test_c_abnormal_ends_fail() {
	for name in crashes exits fails_in_child; do
		assert_status 1 "$SRCDIR/tests/run-test" "$sample" -r $name
		assert_contains "not ok 1 $name" "$OUTPUT"
	done
}

test_c_timeout_cleans_up() {
	TMPDIR=$SCRATCH GPUMEM_TEST_TIME_SCALE=1 assert_status 1 "$sample" -r hangs
	assert_contains 'timed out after 1 s' "$OUTPUT"
	assert_eq '' "$(ls -A)"
}

test_shell() {
	cat >sample.sh <<-END
		. "$SRCDIR/tests/tap.sh"
		test_a() { true; }
		test_b() { false; true; }
		test_c() { need no-such-tool; }
		test_d() { assert_eq 1 2; }
		tap_main
	END
	assert_status 1 bash sample.sh
	assert_contains 'ok 3 c # SKIP no no-such-tool' "$OUTPUT"
	assert_contains 'pass:1 fail:2 xfail:0 xpass:0 skip:1' "$OUTPUT"
}

test_python() {
	need "${PYTHON:-python3}"
	cat >sample.py <<-END
		import tap, unittest
		class A(unittest.TestCase):
		    def test_a(self): print("not ok")
		    def test_b(self): self.fail()
		    def test_c(self): tap.need("no_such_module")
		    def test_d(self):
		        with self.subTest(1): raise OSError
		class B(A):
		    @classmethod
		    def setUpClass(cls): raise OSError
		class C(A):
		    @classmethod
		    def setUpClass(cls): tap.need("no_such_module")
		tap.main()
	END
	assert_status 1 "$SRCDIR/tests/run-test" sample.py
	assert_contains 'ok 3 A.c # SKIP no Python module no_such_module' "$OUTPUT"
	assert_contains 'ok 9 C.d # SKIP' "$OUTPUT"
	assert_contains 'pass:1 fail:3 xfail:0 xpass:0 skip:5' "$OUTPUT"
}

tap_main "$@"
