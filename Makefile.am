# SPDX-License-Identifier: Apache-2.0
ACLOCAL_AMFLAGS = -I m4
AM_CPPFLAGS = -include config.h -I$(top_srcdir) -DPKGLIBDIR='"$(pkglibdir)"'
AM_CFLAGS = -std=gnu11 -pthread $(WARN_CFLAGS)
ARFLAGS = cr

bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
check_LTLIBRARIES =
lib_LTLIBRARIES =
pkglib_LTLIBRARIES =
noinst_LTLIBRARIES =
noinst_LIBRARIES =
include_HEADERS =
noinst_HEADERS =
dist_man_MANS =
TESTS =
CLEANFILES =
EXTRA_DIST = CONTRIBUTING.md LICENSE docs quickstart ruff.toml scripts

include include/Makemodule.am
include common/Makemodule.am
include core/Makemodule.am
include plan/Makemodule.am
include cuda/Makemodule.am
include cuda/emu/Makemodule.am
include fs/Makemodule.am
include lib/Makemodule.am
include preload/Makemodule.am
include tools/Makemodule.am
include examples/Makemodule.am
include python/Makemodule.am
include man/Makemodule.am
include system/Makemodule.am
include tests/Makemodule.am
