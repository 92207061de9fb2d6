# SPDX-License-Identifier: Apache-2.0
AC_PREREQ([2.69])
AC_INIT([gpumemfs], [0.1.0])
AC_CONFIG_SRCDIR([core/core.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

# Autoconf removes core dumps with "rm -f core", which fails on our folder of that name, and then
# skips the rest of its clean-up.
m4_divert_text([DEFAULTS], [rm ()
{
  if test "x$1 $2" = "x-f core" && test -d core; then shift; shift; set -- -f "$[@]"; fi
  command rm "$[@]"
}])

AC_PROG_CC
AC_USE_SYSTEM_EXTENSIONS
AC_SYS_LARGEFILE
: "${AR_FLAGS:=cr}"
AM_PROG_AR
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AC_SEARCH_LIBS([dlopen], [dl])
PKG_CHECK_MODULES([FUSE], [fuse3 >= 3.14], [],
	[AC_MSG_ERROR([libfuse 3.14 or newer is needed (Debian: libfuse3-dev)])])
AC_CHECK_HEADER([uthash.h], [], [AC_MSG_ERROR([uthash is needed (Debian: uthash-dev)])])
AC_CHECK_LIB([csv], [csv_init], [AC_SUBST([CSV_LIBS], [-lcsv])],
	[AC_MSG_ERROR([libcsv is needed (Debian: libcsv-dev)])])
PKG_CHECK_MODULES([JANSSON], [jansson >= 2.11], [],
	[AC_MSG_ERROR([Jansson is needed (Debian: libjansson-dev)])])
PKG_CHECK_MODULES([SMARTCOLS], [smartcols >= 2.33], [],
	[AC_MSG_ERROR([libsmartcols is needed (Debian: libsmartcols-dev)])])
PKG_CHECK_MODULES([CURSES], [ncursesw], [],
	[AC_MSG_ERROR([ncurses is needed (Debian: libncurses-dev)])])
AC_CHECK_HEADER([bsd/sys/tree.h], [],
	[AC_MSG_ERROR([libbsd's headers are needed (Debian: libbsd-dev)])])

AC_ARG_ENABLE([werror],
	[AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARN_CFLAGS="-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2"
AS_IF([test "x$enable_werror" = xyes], [WARN_CFLAGS="$WARN_CFLAGS -Werror"])
AC_SUBST([WARN_CFLAGS])

AC_REQUIRE_AUX_FILE([tap-driver.sh])
AC_ARG_VAR([PYTHON], [the interpreter for tests written in Python])
: "${PYTHON:=python3}"

AC_ARG_ENABLE([sanitizer],
	[AS_HELP_STRING([--enable-sanitizer=address|thread],
		[build with AddressSanitizer and UBSan, or with ThreadSanitizer])])
AS_CASE([$enable_sanitizer],
	[address], [CFLAGS="$CFLAGS -fsanitize=address,undefined -fno-sanitize-recover=all"],
	[thread], [CFLAGS="$CFLAGS -fsanitize=thread"],
	[no|""], [enable_sanitizer=],
	[AC_MSG_ERROR([--enable-sanitizer takes address or thread])])
AC_SUBST([SANITIZER], [$enable_sanitizer])
AC_DEFINE_UNQUOTED([SANITIZER], ["$SANITIZER"], [The sanitizer that is built in, or "".])

AC_ARG_ENABLE([debug],
	[AS_HELP_STRING([--enable-debug],
		[assert which locks are held, and their order (implied by a sanitizer)])])
AS_IF([test "x$enable_debug" = xyes || test -n "$enable_sanitizer"],
	[AC_DEFINE([GM_DEBUG], [1], [Whether the checks of common/lock.h are built in.])])

# Automake writes a rule for a script only if TESTS names it, even if under a false condition.
AM_CONDITIONAL([ONLY_ON_REQUEST], [false])

AC_CONFIG_FILES([Makefile lib/gpumem.pc])
AC_OUTPUT
