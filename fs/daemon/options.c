// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/options.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/size.h"
#include "core/lease.h"

#define DAY_MS 86400000

struct option {
	const char *name;
	const char *value; /* its placeholder in the help; NULL for a flag */
	bool (*parse)(const struct option *option, const char *text, void *field);
	size_t field;
	const char *accepts; /* NULL for a count, which has @min and @max */
	unsigned int min, max;
	const char *help;
	const char *const *choices; /* for parse_choice(): its words in order, then NULL */
	bool live; /* sys/options can change it; see settings.c */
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

static bool parse_limit(const struct option *option, const char *text, void *field)
{
	return (is_size(text) || !strcmp(text, "none")) && parse_text(option, text, field);
}

/* @field is an enum. */
static bool parse_choice(const struct option *option, const char *text, void *field)
{
	for (unsigned int i = 0; option->choices[i]; i++) {
		if (!strcmp(text, option->choices[i])) {
			memcpy(field, &i, sizeof(i));
			return true;
		}
	}
	return false;
}

static bool parse_bytes(const struct option *option, const char *text, void *field)
{
	return !gm_size_parse(text, 0, field) && *(uint64_t *)field;
}

static bool parse_seconds(const struct option *option, const char *text, void *field)
{
	return !gm_seconds_parse(text, field);
}

static bool parse_recall(const struct option *option, const char *text, void *field)
{
	return parse_seconds(option, text, field) && *(uint64_t *)field &&
	       *(uint64_t *)field <= DAY_MS;
}

static bool parse_turn(const struct option *option, const char *text, void *field)
{
	*(uint64_t *)field = GM_TURN_AUTO;
	return !strcmp(text, "auto") ||
	       (parse_seconds(option, text, field) && *(uint64_t *)field <= DAY_MS);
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

static const char *const policies[] = {
	[GM_POLICY_ADAPTIVE] = "adaptive", [GM_POLICY_LRU] = "lru", NULL
};

static const char *const delete_modes[] = {
	[GM_DELETE_KEEP] = "keep", [GM_DELETE_KILL] = "kill", NULL
};

static const struct option table[] = {
	{ "driver", "NAME", parse_driver, FIELD(driver), "auto, cuda, emu or a library's path",
	  .help = "auto (the default), cuda, emu, or a library's path" },
	{ "devices", "A:B", parse_devices, FIELD(devices), "ordinals or UUIDs joined by ':'",
	  .help = "the GPUs to use, by ordinal or UUID (all usable)" },
	{ "size", "SIZE", parse_size, FIELD(size), A_SIZE,
	  .help = "each device's limit (its memory less the headroom)" },
	{ "user_hold", "SIZE", parse_limit, FIELD(user_hold), A_SIZE ", or none",
	  .help = "limit on what each user holds on a device (none)", .live = true },
	{ "user_size", "SIZE", parse_limit, FIELD(user_size), A_SIZE ", or none",
	  .help = "limit on each user's files on a device (none)", .live = true },
	{ "headroom", "SIZE", parse_size, FIELD(headroom), A_SIZE,
	  .help = "GPU memory kept free for other programs (about 5%)", .live = true },
	{ "split", "S:S/S", parse_split, FIELD(split),
	  "sizes, with ':' within a GPU and '/' between GPUs, such as 1G:2G/50%",
	  .help = "virtual devices' limits; '/' starts the next GPU" },
	{ "min_sms", "N", parse_count, FIELD(min_sms), NULL, 0, 65535,
	  .help = "skip GPUs with fewer multiprocessors (8)" },
	{ "swap", "SIZE", parse_size, FIELD(swap), A_SIZE,
	  .help = "limit on staging; 0 for no swap (50% of host memory)", .live = true },
	{ "swap_dir", "DIR", parse_text, FIELD(swap_dir), "a directory",
	  .help = "keep staging in files there, not in memory" },
	{ "swap_warm", "SIZE", parse_size, FIELD(swap_warm), A_SIZE,
	  .help = "staging to keep registered ahead of need (0)", .live = true },
	{ "policy", "NAME", parse_choice, FIELD(policy), "adaptive or lru", .choices = policies,
	  .help = "what to swap out first: adaptive (the default) or lru", .live = true },
	{ "linger", "SECONDS", parse_seconds, FIELD(linger_ms),
	  "seconds, such as 30 or 0.5, up to a year",
	  .help = "how long to keep the context of an empty GPU (60)", .live = true },
	{ "wait", "SECONDS", parse_seconds, FIELD(wait_ms),
	  "seconds, such as 30 or 0.5, up to a year",
	  .help = "how long an allocation may wait for room (0)", .live = true },
	{ "recall", "SECONDS", parse_recall, FIELD(recall_ms), "seconds, from 0.001 to a day",
	  .help = "how long a recall may take before it is overdue (5)", .live = true },
	{ "turn", "SECONDS", parse_turn, FIELD(turn_ms), "seconds, up to a day, or auto",
	  .help = "how long a lease in use keeps its memory (auto)", .live = true },
	{ "delete", "MODE", parse_choice, FIELD(delete_mode), "keep or kill",
	  .choices = delete_modes,
	  .help = "what rm does to a file's holders: keep (the default) or kill", .live = true },
	{ "share", "WHO", parse_share, FIELD(share_readers), "writers or readers",
	  .help = "who may attach: writers (the default) or readers" },
	{ "chardev", "NAME", parse_chardev, FIELD(chardev), "a name for /dev, or none",
	  .help = "the character device's name, or none (gpumem)" },
	{ "socket", "PATH", parse_text, FIELD(socket), "a path",
	  .help = "the attach socket (in the runtime directory)" },
	{ "supervise", NULL, parse_flag, FIELD(supervise),
	  .help = "keep every file when the daemon dies or is restarted" },
	{ "takeover", NULL, parse_flag, FIELD(takeover),
	  .help = "supervise, and take over such a mount if there is one" },
	{ "private_socket", "PATH", parse_text, FIELD(private_socket), "a path",
	  .help = "the supervisor's socket (in the runtime directory)" },
	{ "max_crashes", "N", parse_count, FIELD(max_crashes), NULL, 1, 1u << 31,
	  .help = "quick deaths in a row that end a supervised mount (20)" },
	{ "nr_inodes", "N", parse_count, FIELD(nr_inodes), NULL, 1, 1u << 31,
	  .help = "limit on files, directories and links (8388608)" },
	{ "max_open", "N", parse_count, FIELD(max_open), NULL, 1, 1u << 31,
	  .help = "limit on each user's open files (262144)" },
	{ "threads", "N", parse_count, FIELD(threads), NULL, 1, 256,
	  .help = "workers that serve requests (one for each CPU, 4 to 16)" },
	{ "copy_streams", "N", parse_count, FIELD(copy_streams), NULL, 1, 4,
	  .help = "streams for each direction of file I/O, 1 to 4 (1)" },
	{ "sync_copies", NULL, parse_flag, FIELD(sync_copies),
	  .help = "finish each copy at once, for debugging" },
	{ "emu_devices", "N", parse_count, FIELD(emu_devices), NULL, 1, 64,
	  .help = "emulated GPUs (1)" },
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
	char names[512] = "";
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

static const struct option *find_option(const char *word)
{
	size_t length = strcspn(word, "=");

	for (const struct option *option = table; option->name; option++)
		if (!strncmp(option->name, word, length) && !option->name[length])
			return option;
	return NULL;
}

static bool is_for_one_user(const char *word)
{
	return !fnmatch("user_size.*", word, 0) || !fnmatch("user_hold.*", word, 0);
}

static int set_for_one_user(struct gm_options *options, const char *word)
{
	const char *number = strchr(word, '.') + 1, *equals = strchr(word, '=');
	struct gm_user_option user = { .kind = fnmatch("user_size.*", word, 0) ? GM_USER_HOLD :
										 GM_USER_SIZE };
	char digits[GM_MAX_FIELD];
	uint64_t uid;

	snprintf(digits, sizeof(digits), "%.*s", (int)strcspn(number, "="), number);
	if (!equals || strlen(digits) == sizeof(digits) - 1 || gm_count_parse(digits, &uid) ||
	    uid >= GM_EVERY_USER)
		return refuse(options, "%.100s: name the user by number, as in %.9s.1000=8G", word,
			      word);
	user.uid = (uid_t)uid;
	user.value = equals + 1;
	if (strcmp(user.value, "default") != 0 && !parse_limit(NULL, equals + 1, &user.value))
		return refuse(options, "%.100s: it takes %s, none or default", word, A_SIZE);
	if (options->user_count == GM_MAX_USER_OPTIONS)
		return refuse(options, "more than %d limits for single users at once",
			      GM_MAX_USER_OPTIONS);
	options->users[options->user_count++] = user;
	return 0;
}

static int parse_word(struct gm_options *options, const char *word)
{
	const struct option *option = find_option(word);

	if (option)
		return set_option(options, option, word);
	if (is_for_one_user(word))
		return set_for_one_user(options, word);
	if (matches(ignored, word))
		return 0;
	if (!strcmp(word, "remount"))
		return refuse(
			options,
			"remount: write to sys/options instead, or to resize, sys/devN/limit");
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
	options->storage_end = storage;
	options->supervise |= options->takeover;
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
		.recall_ms = 5000,
		.turn_ms = GM_TURN_AUTO,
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
	if (!options->supervise && (options->private_socket || options->max_crashes))
		return refuse(options, "private_socket= and max_crashes= need supervise");
	return 0;
}

void gm_options_free(struct gm_options *options)
{
	free(options->storage);
	options->storage = NULL;
}

static int change_one(struct gm_options *options, const char *word)
{
	const struct option *option = find_option(word);

	if (is_for_one_user(word))
		return set_for_one_user(options, word);
	if (!option)
		return refuse(options, "'%.100s': not an option that can be changed", word);
	if (!option->live)
		return refuse(options, "%.100s: only a new mount%s can change %s%s", word,
			      options->supervise && gm_options_kind(word) == GM_WORD_RESTART ?
				      " or a restart" :
				      "",
			      option->name,
			      strcmp(option->name, "size") != 0 ? "" : "; write sys/devN/limit");
	return set_option(options, option, word);
}

enum gm_word_kind gm_options_kind(const char *word)
{
	/* clang-format off */
	static const char *const by_restart[] = {
		"size=*", "nr_inodes=*", "max_open=*", "threads=*", "copy_streams=*",
		"sync_copies", "emu_strict", "max_crashes=*", "debug", "supervise", "takeover", NULL,
	};
	/* clang-format on */
	const struct option *option = find_option(word);

	if (option ? option->live : is_for_one_user(word))
		return GM_WORD_LIVE;
	if (matches(by_restart, word))
		return GM_WORD_RESTART;
	return !option && matches(ignored, word) ? GM_WORD_IGNORED : GM_WORD_FIXED;
}

void gm_options_drop_sizes(struct gm_options *options)
{
	options->user_count = 0;
	for (const struct option *option = table; option->name; option++)
		if (option->live && (option->parse == parse_size || option->parse == parse_limit))
			*(const char **)((char *)options + option->field) = NULL;
}

int gm_options_change(struct gm_options *options, char *text)
{
	int err = 0;

	while (!err && text)
		err = change_one(options, strsep(&text, ",\n"));
	return err;
}

/* A value stays on its line, whatever bytes a path has. */
static void print_text(const char *text, FILE *out)
{
	for (const unsigned char *c = (const unsigned char *)text; *c; c++)
		fprintf(out, *c < ' ' || *c > '~' || *c == '\\' ? "\\x%02x" : "%c", *c);
}

static void print_number(uint64_t number, FILE *out)
{
	if (number)
		fprintf(out, "%" PRIu64, number);
	else
		fputs("default", out);
}

/* A number has a range in the table. Any other parser that does not store text needs a branch. */
static void print_value(const struct option *option, const void *field, FILE *out)
{
	if (option->parse == parse_flag)
		fprintf(out, "%d", *(const bool *)field);
	else if (option->parse == parse_share)
		fputs(*(const bool *)field ? "readers" : "writers", out);
	else if (option->parse == parse_choice)
		fputs(option->choices[*(const unsigned int *)field], out);
	else if (option->parse == parse_turn && *(const uint64_t *)field == GM_TURN_AUTO)
		fputs("auto", out);
	else if (option->parse == parse_seconds || option->parse == parse_recall ||
		 option->parse == parse_turn)
		fprintf(out, "%.12g", (double)*(const uint64_t *)field / 1000);
	else if (option->max)
		print_number(*(const unsigned int *)field, out);
	else if (option->parse == parse_bytes)
		print_number(*(const uint64_t *)field, out);
	else
		print_text(*(const char *const *)field ?: "none", out);
}

/* Return: the text, for the caller to free, or NULL. */
static char *value_of(const struct gm_options *options, const struct option *option)
{
	char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	if (out) {
		print_value(option, (const char *)options + option->field, out);
		fclose(out);
	}
	return text;
}

bool gm_options_agree(const struct gm_options *options, const struct gm_options *asked,
		      const char *word)
{
	const struct option *option = find_option(word);
	char *old, *new;
	bool same;

	if (!option) {
		for (unsigned int i = 0; i < options->fuse_count; i++)
			if (!strcmp(options->fuse[i], word))
				return true;
		return false;
	}
	old = value_of(options, option);
	new = value_of(asked, option);
	same = old && new && !strcmp(old, new);
	/* Text that was not given prints as "none" too. */
	if (same && !option->choices && !strcmp(old, "none"))
		same = *(const char *const *)((const char *)options + option->field);
	free(old);
	free(new);
	return same;
}

void gm_options_print(const struct gm_options *options, gm_resolve_fn *resolve, void *context,
		      FILE *out)
{
	for (const struct option *option = table; option->name; option++) {
		fprintf(out, "%s ", option->name);
		if (!resolve(context, option->name, out))
			print_value(option, (const char *)options + option->field, out);
		fputc('\n', out);
	}
	for (unsigned int i = 0; i < options->fuse_count; i++) {
		const char *word = options->fuse[i], *equals = strchr(word, '=');

		fprintf(out, "%.*s ", (int)strcspn(word, "="), word);
		print_text(equals ? equals + 1 : "1", out);
		fputc('\n', out);
	}
}

unsigned int gm_options_threads(const struct gm_options *options)
{
	cpu_set_t cpus;

	if (options->threads)
		return options->threads;
	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return 16;
	return (unsigned int)MIN(MAX(CPU_COUNT(&cpus), 4), 16);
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
	      "user_size.UID= and user_hold.UID= set a limit for one user.\n"
	      "Files last until the unmount. See gpumemfs(8).\n\n"
	      "Example: gpumemfs /gpumem -o size=80%,swap=32G\n",
	      out);
}
