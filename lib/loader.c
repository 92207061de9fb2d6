// SPDX-License-Identifier: Apache-2.0
/*
 * Choosing the driver's library.
 *
 * Loading a library runs its code, and anyone can serve a FUSE mount that says what it likes. So a
 * path from the daemon is used only if the kernel says that root or the caller made the mount.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/internal.h"

#define SETTING_PREFIX "GPUMEM_EMU_"

/* A build that is not installed, such as the Python package's, knows only the usual prefix. */
#ifndef PKGLIBDIR
#define PKGLIBDIR "/usr/local/lib/gpumemfs"
#endif
#define INSTALLED_EMULATOR PKGLIBDIR "/emu/" GM_DRIVER_NAME

static const char *setting(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

/* Each copy of the emulator has its own GPUs, so reuse the one that the program has loaded. */
static const char *emulator_in_use(void)
{
	void *library = dlopen(GM_DRIVER_NAME, RTLD_NOW | RTLD_NOLOAD), *marker;
	const char *path = NULL;
	Dl_info where;

	if (!library)
		return NULL;
	marker = dlsym(library, GM_EMU_MARKER);
	if (marker && dladdr(marker, &where))
		path = where.dli_fname; /* the emulator is never unloaded */
	dlclose(library);
	return path;
}

static int find_emulator(const struct gpumem *mount, const struct gm_session *session,
			 const char **file)
{
	const char *named = session->info.driver_path;
	bool trusted;

	*file = setting("GPUMEM_EMU_LIBRARY") ?: emulator_in_use();
	if (*file)
		return 0;
	trusted = gm_mount_is_trusted(session->device);
	if (trusted && !strcmp(session->info.driver, "emu") && *named == '/' &&
	    !access(named, R_OK))
		*file = named;
	else if (!access(INSTALLED_EMULATOR, R_OK))
		*file = INSTALLED_EMULATOR;
	if (*file)
		return 0;
	return gm_error_say(trusted ? -ENOENT : -EPERM, mount->root,
			    "%s, and none is installed; name the emulator's " GM_DRIVER_NAME
			    " in GPUMEM_DRIVER",
			    trusted ? "the daemon's emulator cannot be read from here" :
				      "another user's mount is not trusted to name an emulator");
}

/* Return: whether the emulator is wanted, or an error. */
static int choose(const struct gpumem *mount, const struct gm_session *session, const char **file)
{
	const char *choice = setting("GPUMEM_DRIVER");
	bool emulated = !strcmp(session->info.driver, "emu");

	if (!choice || !strcmp(choice, "auto"))
		choice = emulated ? "emu" : "cuda";
	if (!strcmp(choice, "emu"))
		return find_emulator(mount, session, file) ?: 1;
	if (!strcmp(choice, "cuda")) {
		*file = GM_DRIVER_NAME;
		return 0;
	}
	*file = choice;
	return emulated;
}

int gm_loader_open(const struct gpumem *mount, const struct gm_session *session,
		   struct gm_driver *driver)
{
	const char *file;
	char why[512];
	int err = choose(mount, session, &file);

	if (err < 0)
		return err;
	if (gm_driver_open(driver, file, why, sizeof(why)))
		return gm_error_say(-ELIBACC, mount->root,
				    "cannot load the driver: %s; install it, or name it in "
				    "GPUMEM_DRIVER",
				    why);
	return 0;
}

int gpumem_driver_path(struct gpumem *mount, char *path, size_t size)
{
	struct gm_session *session;
	const char *file;
	int result = gm_session_get(mount, true, &session);

	if (result)
		return result;
	result = choose(mount, session, &file);
	if (result >= 0)
		result = gm_text_copy(path, size, file) ?: result;
	gm_session_put(session);
	return result;
}

/* Accept only numeric GPUMEM_EMU_ settings, so that a mount cannot inject a path or a variable. */
static bool is_setting(const char *line)
{
	const char *value = line + strspn(line, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");

	return !strncmp(line, SETTING_PREFIX, strlen(SETTING_PREFIX)) && *value++ == '=' &&
	       !value[strspn(value, "0123456789,-")] &&
	       strncmp(line, SETTING_PREFIX "LIBRARY=", value - line) != 0 &&
	       strncmp(line, SETTING_PREFIX "CONTROL=", value - line) != 0 &&
	       strncmp(line, SETTING_PREFIX "COSTS=", value - line) != 0;
}

int gpumem_driver_settings(struct gpumem *mount, char *text, size_t size)
{
	struct gm_session *session;
	char lines[sizeof(session->info.emu_settings)], words[sizeof(lines)] = "";
	char *end = words, *rest;
	int err = gm_session_get(mount, true, &session);

	if (err)
		return err;
	memcpy(lines, session->info.emu_settings, sizeof(lines));
	gm_session_put(session);
	for (char *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
		if (is_setting(line))
			end = stpcpy(stpcpy(end, end == words ? "" : " "), line);
	return gm_text_copy(text, size, words);
}
