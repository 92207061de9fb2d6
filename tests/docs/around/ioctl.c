// SPDX-License-Identifier: Apache-2.0
#include <assert.h>
#include <err.h>
#include <fcntl.h>
#include <gpumem_ioctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

int main(void)
{
	/* EXAMPLE */
	assert(!system("grep -x 'used_bytes 67108864' /gpumem/sys/dev0/stats"));
}
