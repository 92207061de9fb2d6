# SPDX-License-Identifier: Apache-2.0
"""CSV as minimalloc defines it, and as people save it."""

from __future__ import annotations

import tap
from planning import Case

HEADER = "id,lower,upper,size\n"
CLEAN = HEADER + "a,0,3,4096\nb,3,9,4096\nc,0,9,1048576\n"


class Forms(Case):
    def test_saved_differently(self) -> None:
        forms: dict[str, str | bytes] = {
            "crlf": CLEAN.replace("\n", "\r\n"),
            "cr": CLEAN.replace("\n", "\r"),
            "no last newline": CLEAN.rstrip(),
            "byte-order mark": "\ufeff" + CLEAN,
            "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
            "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
            "aligned with spaces": CLEAN.replace(",", "   "),
            "spaces": CLEAN.replace(",", " ,\xa0 "),
            "quotes": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
            "capitals": CLEAN.replace(HEADER, "ID,Lower,UPPER,Size\n"),
            "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
            "title": 'Step 3; the "big" model, size\n\n' + CLEAN,
            "trailing separators": CLEAN.replace("\n", ",,\n"),
            "header again": CLEAN.replace("c,", HEADER + "c,"),
            "thousands": CLEAN.replace("1048576", '"1,048,576"').replace("4096", "4 096"),
            "decimals": CLEAN.replace("4096", "4096.0"),
            "exponents": CLEAN.replace("4096", "4.096000e+03"),
            "exponents of zero": CLEAN.replace(",3,", ",3E+00,"),
            "units": CLEAN.replace("4096", "4KiB").replace("1048576", "1M"),
        }
        expected = self.plan(CLEAN)
        for name, text in forms.items():
            with self.subTest(name):
                self.assertEqual(expected, self.plan(text))

    def test_other_columns_are_kept_and_offset_goes_last(self) -> None:
        text = 'size;offset;Note;buffer_id;hint;begin;upper\n8;16;"a, ""b""\nc";x;-1;0;1\n'
        expected = 'size,Note,buffer_id,hint,begin,upper,offset\n8,"a, ""b""\nc",x,-1,0,1,16\n'
        self.assertEqual(expected, self.plan(text)[0])

    def test_end_is_inclusive(self) -> None:
        self.assertIn("heap 8 ", self.plan("id,start,upper,size\na,0,1,8\nb,1,2,8\n")[1])
        self.assertIn("heap 16 ", self.plan("id,start,end,size\na,0,1,8\nb,1,2,8\n")[1])
        self.assertIn("heap 8 ", self.plan("id,start,end,size,gaps\na,0,9,8,2-3\nb,2,3,8\n")[1])

    def test_gaps_lend_space(self) -> None:
        text = "id,lower,upper,size,gaps\na,0,9,8,6-8@6:8 2-4\nb,2,4,8,\nc,6,8,6,\n"
        self.assertEqual(["0"] * 3, [row["offset"] for row in self.rows(text).values()])

    def test_both_alignments_hold(self) -> None:
        text = "id,lower,upper,size,alignment,offset\na,0,1,1,,0\nb,0,1,1,6,\n"
        self.assertEqual("12", self.rows(text, "--alignment", "4")["b"]["offset"])

    def test_emptiness(self) -> None:
        for text in ("", " \r\n", "\ufeff", HEADER):
            self.assertEqual("id,lower,upper,size,offset\n", self.plan(text)[0])
        rows = self.rows(HEADER + "a,0,9,8\nb,0,9,0\nc,4,4,8\n")
        self.assertEqual(["0"] * 3, [row["offset"] for row in rows.values()])


class Errors(Case):
    def test_rows(self) -> None:
        for row, message in {
            "d,0,1,-4": "the size is negative",
            "d,5,1,4": "buffer 'd': upper (1) is below lower (5)",
            "a,0,1,4": "the id 'a' is repeated from line 2",
            "d,0,1,9223372036854775808": "overflow",
            "d,0,1,9223372036854775807": "buffer 'd': overflow",
            "d,0,1,1.024": "the size '1.024' is not a whole number",
            "d,0,1,1.000": "the size '1.000' is not a whole number",
            "d,0,1,1.05E+06": "the size '1.05E+06' may have been rounded",
            "d,0,1,1e+05": "the size '1e+05' may have been rounded",
            "d,0,1,1.25e+01": "the size '1.25e+01' is not a whole number",
            "Total,3,21,1056768": "'Total' looks like a row of totals",
            "d,0,1,1,024": "the row has 5 cells, but the header has 4",
            "d,0,x\x1b,4": "the upper 'x\\x1b' is not",
            "d,0,1": "the size is missing",
            ",0,1,4": "the id is missing",
            '"d,0,1,4\ne,0,1,4': "a quote is never closed",
        }.items():
            self.refuses(CLEAN + row + "\n", ":5: " + message)

    def test_lines_are_counted_through_titles_and_quotes(self) -> None:
        self.refuses(f'title\r\n\r\n{HEADER}"a\r\nb",0,1,1\r\n\r\nc,0,1,-1', ":7: the size")

    def test_a_comma_may_be_a_decimal_mark(self) -> None:
        self.refuses("id;lower;upper;size\na;0;1,250;8\n", "'1,250' is not a whole number")

    def test_headers(self) -> None:
        self.refuses("id,lower,size\n", ":1: the header has no 'upper' column")
        self.refuses("id,lower,upper,end,size\n", ":1: the header has two 'upper' columns")
        self.refuses("a,0,1,8\n", "is a header such as")
        self.refuses(HEADER + "," * 20000, "limit of 16384 columns")
        self.refuses(b"PK\x03\x04\x00", "not text")

    def test_constraints(self) -> None:
        header = "id,lower,upper,size,alignment,offset,gaps\n"
        for rows, message in {
            "a,0,9,8,0": ":2: buffer 'a': the alignment must be at least 1",
            "a,0,9,8,4,2": ":2: buffer 'a': offset 2 is not a multiple",
            "a,0,9,8,1,-1": ":2: the offset is negative",
            "a,0,9,8,1,,1-2@3": ":2: the gap '1-2@3' is neither",
            "a,0,9,8,1,,1-20": "is outside the buffer's lifetime",
            "a,0,9,8,1,0\nb,8,9,8,1,4": ":3: conflicting fixed offsets: buffers 'a' (line 2) and",
        }.items():
            self.refuses(header + rows, message)

    def test_a_huge_file_is_refused_unread(self) -> None:
        with (self.scratch / "huge.csv").open("w") as huge:
            huge.truncate((1 << 30) + 1)
        self.refuses("", "limit of 1 GiB", "huge.csv")


if __name__ == "__main__":
    tap.main()
