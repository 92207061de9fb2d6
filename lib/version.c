// SPDX-License-Identifier: Apache-2.0
#include "lib/gpumem.h"

const char *gpumem_version(void)
{
	return PACKAGE_VERSION;
}
