// SPDX-License-Identifier: Apache-2.0
/* A library that was linked against a driver newer than the preload library. */
int cuFromTheFuture(void);
int call_future(void);

int call_future(void)
{
	return cuFromTheFuture();
}
