// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/options.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/size.h"

struct option {
	const char *name;
	const char *value; /* its placeholder in the help; NULL for a flag */
	bool (*parse)(const struct option *option, const char *text, void *field);
	size_t field;
	const char *accepts; /* NULL for a count, which has @min and @max */
	unsigned int min, max;
	const char *help;
};

char gm_options_field(const char **list, char field[GM_MAX_FIELD])
{
	size_t length = strcspn(*list, ":/");
	char end = (*list)[length];

	snprintf(field, GM_MAX_FIELD, "%.*s", length < GM_MAX_FIELD ? (int)length : 0, *list);
	*list += length + (end != '\0');
	return end;
}

static bool parse_flag(const struct option *option, const char *text, void *field)
{
	*(bool *)field = true;
	return true;
}

static bool parse_text(const struct option *option, const char *text, void *field)
{
	*(const char **)field = text;
	return *text != '\0';
}

static bool parse_count(const struct option *option, const char *text, void *field)
{
	uint64_t count;

	if (gm_count_parse(text, &count) || count < option->min || count > option->max)
		return false;
	*(unsigned int *)field = (unsigned int)count;
	return true;
}

/* With less, the kernel could not read a page of a mapping. */
static bool parse_max_read(const struct option *option, const char *text, void *field)
{
	return parse_count(option, text, field) &&
	       *(unsigned int *)field >= (unsigned int)getpagesize();
}

static bool is_size(const char *text)
{
	uint64_t bytes;

	return !gm_size_parse(text, 1, &bytes);
}

static bool parse_size(const struct option *option, const char *text, void *field)
{
	return is_size(text) && parse_text(option, text, field);
}

static bool parse_bytes(const struct option *option, const char *text, void *field)
{
	return !gm_size_parse(text, 0, field) && *(uint64_t *)field;
}

static bool parse_seconds(const struct option *option, const char *text, void *field)
{
	return !gm_seconds_parse(text, field);
}

static bool parse_driver(const struct option *option, const char *text, void *field)
{
	return (!strcmp(text, "auto") || !strcmp(text, "cuda") || !strcmp(text, "emu") ||
		strchr(text, '/') || strstr(text, ".so")) &&
	       parse_text(option, text, field);
}

static bool parse_share(const struct option *option, const char *text, void *field)
{
	*(bool *)field = !strcmp(text, "readers");
	return *(bool *)field || !strcmp(text, "writers");
}

static bool parse_policy(const struct option *option, const char *text, void *field)
{
	bool lru = !strcmp(text, "lru");

	*(enum gm_policy *)field = lru ? GM_POLICY_LRU : GM_POLICY_ADAPTIVE;
	return lru || !strcmp(text, "adaptive");
}

static bool parse_chardev(const struct option *option, const char *text, void *field)
{
	static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				      "0123456789_-.";
	size_t length = strspn(text, allowed);

	return !text[length] && length < GM_MAX_FIELD && *text != '.' &&
	       parse_text(option, text, field);
}

static bool parse_devices(const struct option *option, const char *text, void *field)
{
	char entry[GM_MAX_FIELD], end;

	for (const char *list = text;;) {
		end = gm_options_field(&list, entry);
		if (!*entry || end == '/')
			return false;
		if (!end)
			return parse_text(option, text, field);
	}
}

static bool parse_split(const struct option *option, const char *text, void *field)
{
	char entry[GM_MAX_FIELD], end;

	for (const char *list = text;;) {
		end = gm_options_field(&list, entry);
		if (!is_size(entry))
			return false;
		if (!end)
			return parse_text(option, text, field);
	}
}

#define FIELD(name) offsetof(struct gm_options, name)
#define A_SIZE "a size such as 512M, 1.5G or 80%"

static const struct option table[] = {
	{ "driver", "NAME", parse_driver, FIELD(driver), "auto, cuda, emu or a library's path",
	  .help = "auto (the default), cuda, emu, or a library's path" },
	{ "devices", "A:B", parse_devices, FIELD(devices), "ordinals or UUIDs joined by ':'",
	  .help = "the GPUs to use, by ordinal or UUID (all usable)" },
	{ "size", "SIZE", parse_size, FIELD(size), A_SIZE,
	  .help = "each device's limit (its memory less the headroom)" },
	{ "user_size", "SIZE", parse_size, FIELD(user_size), A_SIZE,
	  .help = "limit on each user's files on a device (none)" },
	{ "headroom", "SIZE", parse_size, FIELD(headroom), A_SIZE,
	  .help = "GPU memory kept free for other programs (about 5%)" },
	{ "split", "S:S/S", parse_split, FIELD(split),
	  "sizes, with ':' within a GPU and '/' between GPUs, such as 1G:2G/50%",
	  .help = "virtual devices' limits; '/' starts the next GPU" },
	{ "min_sms", "N", parse_count, FIELD(min_sms), NULL, 0, 65535,
	  "skip GPUs with fewer multiprocessors (8)" },
	{ "swap", "SIZE", parse_size, FIELD(swap), A_SIZE,
	  .help = "limit on staging; 0 for no swap (50% of host memory)" },
	{ "swap_dir", "DIR", parse_text, FIELD(swap_dir), "a directory",
	  .help = "keep staging in files there, not in memory" },
	{ "swap_warm", "SIZE", parse_size, FIELD(swap_warm), A_SIZE,
	  .help = "staging to keep registered ahead of need (0)" },
	{ "policy", "NAME", parse_policy, FIELD(policy), "adaptive or lru",
	  .help = "what to swap out first: adaptive (the default) or lru" },
	{ "linger", "SECONDS", parse_seconds, FIELD(linger_ms),
	  "seconds, such as 30 or 0.5, up to a year",
	  .help = "how long to keep the context of an empty GPU (60)" },
	{ "wait", "SECONDS", parse_seconds, FIELD(wait_ms),
	  "seconds, such as 30 or 0.5, up to a year",
	  .help = "how long an allocation may wait for room (0)" },
	{ "share", "WHO", parse_share, FIELD(share_readers), "writers or readers",
	  .help = "who may attach: writers (the default) or readers" },
	{ "chardev", "NAME", parse_chardev, FIELD(chardev), "a name for /dev, or none",
	  .help = "the character device's name, or none (gpumem)" },
	{ "socket", "PATH", parse_text, FIELD(socket), "a path",
	  .help = "the attach socket (in the runtime directory)" },
	{ "nr_inodes", "N", parse_count, FIELD(nr_inodes), NULL, 1, 1u << 31,
	  "limit on files, directories and links (8388608)" },
	{ "max_open", "N", parse_count, FIELD(max_open), NULL, 1, 1u << 31,
	  "limit on each user's open files (262144)" },
	{ "threads", "N", parse_count, FIELD(threads), NULL, 1, 256,
	  "workers that serve requests (one for each CPU, 4 to 16)" },
	{ "copy_streams", "N", parse_count, FIELD(copy_streams), NULL, 1, 4,
	  "streams for each direction of file I/O, 1 to 4 (1)" },
	{ "sync_copies", NULL, parse_flag, FIELD(sync_copies),
	  .help = "finish each copy at once, for debugging" },
	{ "emu_devices", "N", parse_count, FIELD(emu_devices), NULL, 1, 64, "emulated GPUs (1)" },
	{ "emu_memory", "SIZE", parse_bytes, FIELD(emu_memory), "a size such as 512M or 4G",
	  .help = "the memory of each (4G)" },
	{ "emu_strict", NULL, parse_flag, FIELD(emu_strict),
	  .help = "make the emulator as harsh as a driver may be" },
	{ "emu_costs", "FILE", parse_text, FIELD(emu_costs), "h100, or a file of costs",
	  .help = "model a GPU's costs: h100, or a file of them (none)" },
	/* libfuse's options that the daemon must know of; they have no line in the help. */
	{ "fsname", "NAME", parse_text, FIELD(source), .accepts = "a name" },
	{ "max_read", "N", parse_max_read, FIELD(max_read),
	  "bytes, from one page (getconf PAGESIZE) to 1073741824", .max = 1u << 30 },
	{ "allow_root", NULL, parse_flag, .field = FIELD(allow_root) },
	{ 0 },
};

/* clang-format off */
static const char *const for_libfuse[] = {
	"ro", "rw", "suid", "nosuid", "dev", "nodev", "exec", "noexec", "sync", "async", "dirsync",
	"noatime", "allow_other", "auto_unmount", "debug",
	"context=*", "fscontext=*", "defcontext=*", "rootcontext=*", NULL,
};

/* Words meant for mount(8), and requests for what is always so or makes no difference here. */
static const char *const ignored[] = {
	"", "defaults", "auto", "noauto", "nofail", "_netdev", "user", "user=*", "users", "nouser",
	"owner", "group", "comment=*", "[xX]-*", "atime", "relatime", "norelatime", "strictatime",
	"nostrictatime", "lazytime", "nolazytime", "diratime", "nodiratime", "default_permissions",
	"nonempty", "subtype=*", "clone_fd", "max_threads=*", "max_idle_threads=*", "iversion",
	"noiversion", "nomand", "silent", "loud", "symfollow", NULL,
};
/* clang-format on */

static bool matches(const char *const *patterns, const char *word)
{
	for (; *patterns; patterns++)
		if (!fnmatch(*patterns, word, 0))
			return true;
	return false;
}

__attribute__((format(printf, 2, 3))) static int refuse(struct gm_options *options,
							const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(options->error, sizeof(options->error), format, args);
	va_end(args);
	return -EINVAL;
}

static int refuse_unknown(struct gm_options *options, const char *word)
{
	char names[384] = "";
	size_t used = 0;

	for (const struct option *option = table; option->help && used < sizeof(names); option++)
		used += (size_t)snprintf(names + used, sizeof(names) - used, "%s, ", option->name);
	return refuse(options, "unknown option '%.100s'; the options are %sand mount's usual flags",
		      word, names);
}

static int set_option(struct gm_options *options, const struct option *option, const char *word)
{
	const char *value = strchr(word, '=');

	if (!value == !option->value &&
	    option->parse(option, value ? value + 1 : "", (char *)options + option->field))
		return 0;
	if (!option->value)
		return refuse(options, "%.100s: %s takes no value", word, option->name);
	if (option->accepts)
		return refuse(options, "%.100s: %s takes %s", word, option->name, option->accepts);
	return refuse(options, "%.100s: %s takes a number from %u to %u", word, option->name,
		      option->min, option->max);
}

static int parse_word(struct gm_options *options, const char *word)
{
	size_t length = strcspn(word, "=");

	for (const struct option *option = table; option->name; option++)
		if (!strncmp(option->name, word, length) && !option->name[length])
			return set_option(options, option, word);
	if (matches(ignored, word))
		return 0;
	if (!strcmp(word, "remount"))
		return refuse(options,
			      "remount: options are fixed; to resize, write sys/devN/limit");
	if (!matches(for_libfuse, word))
		return refuse_unknown(options, word);
	if (options->fuse_count == GM_MAX_FUSE_OPTIONS)
		return refuse(options, "more than %d mount flags", GM_MAX_FUSE_OPTIONS);

	options->fuse[options->fuse_count++] = word;
	options->noatime |= !strcmp(word, "noatime");
	options->foreground |= !strcmp(word, "debug");
	return 0;
}

/*
 * Copy each word of @list to *@storage and parse it there. A comma belongs to its word after a
 * backslash, as in libfuse, and between double quotes, as in an SELinux context.
 */
static int parse_list(struct gm_options *options, const char *list, char **storage)
{
	int err;

	do {
		const char *word = *storage;

		for (bool quoted = false; *list && (quoted || *list != ','); list++) {
			if (*list == '"')
				quoted = !quoted;
			else if (*list == '\\' && list[1])
				list++;
			*(*storage)++ = *list;
		}
		*(*storage)++ = '\0';
		err = parse_word(options, word);
	} while (!err && *list++);
	return err;
}

static bool is_flag(const char *arg, const char *brief, const char *full)
{
	return !strcmp(arg, brief) || !strcmp(arg, full);
}

static int parse_switch(struct gm_options *options, const char *arg)
{
	if (is_flag(arg, "-f", "--foreground"))
		options->foreground = true;
	else if (is_flag(arg, "-h", "--help"))
		options->help = true;
	else if (is_flag(arg, "-V", "--version"))
		options->version = true;
	else if (is_flag(arg, "-d", "--debug"))
		return parse_word(options, "debug");
	else if (!strcmp(arg, "-s"))
		options->threads = 1;
	else if (strcmp(arg, "-n") != 0 && strcmp(arg, "-v") != 0) /* mount(8) passes these on */
		return refuse(options, "unknown flag '%.100s'; try --help", arg);
	return 0;
}

static int parse_arguments(struct gm_options *options, int argc, const char *const *argv)
{
	const char *operands[2];
	char *storage = options->storage;
	bool flags = true;
	int count = 0, err = 0;

	for (int i = 1; i < argc && !err; i++) {
		const char *arg = argv[i];

		if (!flags || arg[0] != '-') {
			if (count == 2)
				return refuse(options, "unexpected '%.100s'; options follow -o",
					      arg);
			operands[count++] = arg;
		} else if (!strcmp(arg, "--")) {
			flags = false;
		} else if (arg[1] != 'o') {
			err = parse_switch(options, arg);
		} else if (arg[2] || i + 1 < argc) {
			err = parse_list(options, arg[2] ? arg + 2 : argv[++i], &storage);
		} else {
			err = refuse(options, "-o needs a list of options, such as size=1G");
		}
	}
	if (count)
		options->mountpoint = operands[count - 1];
	if (!options->source)
		options->source = count == 2 && *operands[0] ? operands[0] : "gpumemfs";
	return err;
}

int gm_options_parse(struct gm_options *options, int argc, const char *const *argv)
{
	size_t length = 1;
	int err;

	*options = (struct gm_options){
		.driver = "auto",
		.min_sms = GM_AUTO_SMS,
		.linger_ms = 60000,
		.copy_streams = 1,
		.nr_inodes = 1u << 23,
		.max_open = 1u << 18,
	};
	for (int i = 1; i < argc; i++)
		length += strlen(argv[i]) + 1;
	options->storage = malloc(length);
	if (!options->storage) {
		refuse(options, "out of memory");
		return -ENOMEM;
	}

	err = parse_arguments(options, argc, argv);
	if (err || options->help || options->version)
		return err;
	if (!options->mountpoint || !*options->mountpoint)
		return refuse(options, "no directory to mount on; try --help");
	if (options->size && options->split)
		return refuse(options, "size= and split= both set the limits; give only one");
	return 0;
}

void gm_options_free(struct gm_options *options)
{
	free(options->storage);
	options->storage = NULL;
}

void gm_options_help(FILE *out)
{
	fputs("Usage: gpumemfs [SOURCE] DIR [-f] [-o OPTION,...]\n"
	      "Mount GPU memory as files, in one directory for each GPU.\n\n"
	      "  -f, --foreground  stay in the foreground, and log to stderr\n"
	      "  -d, --debug       the same, and log every request\n"
	      "  -h, --help        print this help\n"
	      "  -V, --version     print the version\n\n"
	      "Options, with their defaults:\n",
	      out);
	for (const struct option *option = table; option->help; option++) {
		int width = fprintf(out, "  %s%s%s", option->name, option->value ? "=" : "",
				    option->value ? option->value : "");

		fprintf(out, "%*s%s\n", 20 - width, "", option->help);
	}
	fputs("\nThe usual mount and FUSE options work too. A SIZE is like 512M, 1.5G or 80%.\n"
	      "Files last until the unmount. See gpumemfs(8).\n\n"
	      "Example: gpumemfs /gpumem -o size=80%,swap=32G\n",
	      out);
}
