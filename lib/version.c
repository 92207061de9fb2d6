// SPDX-License-Identifier: Apache-2.0
#include "include/gpumem.h"

const char *gpumem_version(void)
{
	return PACKAGE_VERSION;
}
