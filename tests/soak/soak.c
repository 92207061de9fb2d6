// SPDX-License-Identifier: Apache-2.0
/* The supervisor: it starts and kills the actors, counts what they did, and audits the end. */
#include <dlfcn.h>
#include <err.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/soak/soak.h"

#define FIRST_UID 61001
#define USERS 3
#define ACTORS (CLIENTS + 2)
#define MAX_KINDS 64
#define DEFAULT_SECONDS 3
#define OVERTIME_SECONDS 30 /* in which a short run may still get round to every kind of action */
#define STALL_SECONDS 60
#define PROGRESS_SECONDS 60
#define TRIM_SECONDS \
	5 /* within which the daemon gives back its free heap once the files have gone */

enum role {
	CLIENT,
	OPERATOR,
	GREMLIN,
	SUPERVISOR,
};

struct kind {
	struct action action;
	enum role role;
	_Atomic uint64_t tried, done;
};

struct player {
	struct actor actor;
	enum role role;
	pid_t pid;
	int lifeline; /* a pipe that ends once it and its tools have all gone */
	_Atomic double seen_at;
};

struct world *world;
static struct kind *kinds; /* the first is the supervisor's; the last has no name */
static struct player *players;
static struct actor supervisor = { "supervisor", .doing = "the final check" };
static struct mount mount;
static uint64_t seconds = DEFAULT_SECONDS, seed = 1;

static void *shared_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	ASSERT_NE(MAP_FAILED, memory);
	return memory;
}

/* Actors */

static struct kind *choose(struct player *player)
{
	struct kind *chosen = NULL;
	unsigned int sum = 0;

	for (struct kind *kind = kinds; kind->action.name; kind++) {
		if (kind->role != player->role)
			continue;
		sum += kind->action.weight;
		if (below(&player->actor, sum) < kind->action.weight)
			chosen = kind;
	}
	ASSERT_TRUE(chosen);
	return chosen;
}

static bool is_let_go(const char *path)
{
	struct gpumem_stat stat;

	return gpumem_stat(path, &stat) == -ENOENT || (stat.pins == stat.pin && !stat.attaches);
}

/* What a dead client held must come free by itself, and its files must be as it left them. */
static void inherit(struct actor *actor, struct slot *slots)
{
	for (struct slot *slot = slots; slot < slots + SLOTS; slot++) {
		ASSERT_TRUE(EVENTUALLY(is_let_go(slot->path))) TH_LOG("%s is held", slot->path);
		slot_check(actor, slot);
	}
}

static int play(struct player *player)
{
	struct actor *actor = &player->actor;

	if (actor->uid != getuid())
		become_user(actor->uid);
	ASSERT_EQ(0, gpumem_open(".", &actor->mount)) TH_LOG("%s", gpumem_error());
	if (actor->slots)
		inherit(actor, actor->slots);
	while (!world->resting) {
		struct kind *kind = choose(player);

		actor->doing = kind->action.name;
		actor->weather = world->weather;
		actor->crashes = world->crashes;
		player->seen_at = gm_now();
		kind->tried++;
		kind->done += kind->action.run(actor);
	}
	gpumem_close(actor->mount);
	return 0;
}

static void start(struct player *player)
{
	int ends[2];
	pid_t pid;

	ASSERT_OK(pipe2(ends, O_CLOEXEC));
	player->seen_at = gm_now();
	pid = IN_CHILD((fcntl(ends[1], F_SETFD, 0), play(player)));
	close(ends[1]);
	player->pid = pid;
	player->lifeline = ends[0];
}

static void bury(struct player *player, int status)
{
	ASSERT_EQ(status, child_result(player->pid))
	TH_LOG("%s ended in %s", player->actor.name, player->actor.doing);
	ASSERT_EQ(0, read(player->lifeline, &(char){ 0 }, 1));
	close(player->lifeline);
}

/* A lease fixes its file's size too, but is_let_go() cannot see one. */
static bool has_leases(const char *client)
{
	char *line = NULL, wanted[32], path[32];
	bool found = false;
	size_t room = 0;

	snprintf(wanted, sizeof(wanted), "%s/", client);
	for (int device = 0; device < DEVICES; device++) {
		FILE *list;

		snprintf(path, sizeof(path), "sys/dev%d/allocations", device);
		list = fopen(path, "re");
		ASSERT_TRUE(list);
		while (getline(&line, &room, list) > 0)
			found |= strstr(line, wanted) && !strstr(line, "\"leases\":0");
		fclose(list);
	}
	free(line);
	return found;
}

static void kill_a_client(void)
{
	struct player *player = &players[below(&supervisor, CLIENTS)];

	kinds->tried++;
	ASSERT_OK(kill(player->pid, SIGKILL));
	bury(player, 128 + SIGKILL);
	ASSERT_TRUE(EVENTUALLY(!has_leases(player->actor.name)));
	start(player);
	kinds->done++;
}

static void check_health(void)
{
	siginfo_t ended = { 0 };

	ASSERT_OK(waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT));
	ASSERT_EQ(0, ended.si_pid)
	TH_LOG("%s has ended, with %d", ended.si_pid == mount.pid ? "the daemon" : "an actor",
	       ended.si_status);
	ASSERT_EQ(0, mount.emu->violations);
	for (struct player *player = players; player < players + ACTORS; player++)
		ASSERT_GT(STALL_SECONDS * th_time_scale(), gm_now() - player->seen_at)
	TH_LOG("%s is stuck in %s", player->actor.name, player->actor.doing);
}

/* The run */

/* What the daemon must have been driven to. */
static const char *const counters[] = { "swap_in_bytes", "swap_out_bytes", "compactions",
					"alloc_failures", "copy_failures" };

/* Each daemon counts from 0, so this is the most that any was seen to reach. */
static uint64_t counted(size_t counter)
{
	static uint64_t most[ARRAY_SIZE(counters)];
	uint64_t now = mount_stat(0, counters[counter]) + mount_stat(1, counters[counter]);

	return most[counter] = MAX(most[counter], now);
}

static bool all_kinds_done(void)
{
	for (const struct kind *kind = kinds; kind->action.name; kind++)
		if (!kind->done)
			return false;
	for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
		if (!counted(i))
			return false;
	return true;
}

static void make_dirs(void)
{
	for (unsigned int i = 0; i < DEVICES; i++) {
		const char *shared = th_format("dev%u/shared", i);

		ASSERT_OK(mkdir(shared, 0755));
		ASSERT_EQ(0, attr_set(shared, "share", "readers"));
		for (struct player *player = players; player < players + CLIENTS; player++) {
			ASSERT_OK(mkdir(player->actor.dirs[i], 0700));
			ASSERT_OK(chown(player->actor.dirs[i], player->actor.uid, -1));
		}
	}
}

/* Nothing else may be there: temporaries go with their clients. */
static void check_and_remove_all(void)
{
	for (unsigned int i = 0; i < CLIENTS; i++) {
		inherit(&supervisor, world->slots[i]);
		for (struct slot *slot = world->slots[i]; slot < world->slots[i] + SLOTS; slot++)
			if (slot_now(slot)->exists)
				slot_remove(&supervisor, slot);
	}
	ASSERT_EQ(0, child_result(IN_CHILD(
			     execlp("sh", "sh", "-c", "rm -r dev*/client? dev*/shared", NULL))));
	for (unsigned int i = 0; i < DEVICES; i++)
		ASSERT_TRUE(EVENTUALLY(!dir_count(th_format("dev%u", i))));
}

static void play_for(double length)
{
	double began = gm_now(), spent = 0, told = 0;

	make_dirs();
	world->resting = false;
	for (unsigned int i = 0; i < ACTORS; i++)
		start(&players[i]);
	while (spent < length ||
	       (!all_kinds_done() && spent < length + OVERTIME_SECONDS * th_time_scale())) {
		usleep(below(&supervisor, 300000) * th_time_scale());
		check_health();
		for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
			counted(i);
		kill_a_client();
		spent = gm_now() - began;
		if (spent - told >= PROGRESS_SECONDS) {
			printf("# %.0f s: %" PRIu64 " MiB checked\n", spent,
			       world->checked_bytes >> 20);
			told = spent;
		}
	}
	world->resting = true;
	for (unsigned int i = 0; i < ACTORS; i++)
		bury(&players[i], 0);
	check_and_remove_all();
}

/* Setting up */

static void add_kinds(enum role role, const struct action *actions)
{
	struct kind *kind = kinds;

	while (kind->action.name)
		kind++;
	for (; actions->name; actions++, kind++) {
		ASSERT_LT(kind, kinds + MAX_KINDS - 1);
		kind->action = *actions;
		kind->role = role;
	}
}

static void cast_client(struct actor *actor, unsigned int number)
{
	snprintf(actor->name, sizeof(actor->name), "client%u", number);
	if (!getuid())
		actor->uid = FIRST_UID + number % USERS;
	actor->slots = world->slots[number];
	for (unsigned int i = 0; i < DEVICES; i++)
		snprintf(actor->dirs[i], sizeof(actor->dirs[i]), "dev%u/client%u", i, number);
	for (unsigned int i = 0; i < SLOTS; i++)
		snprintf(actor->slots[i].path, PATH_SIZE, "dev%u/client%u/%u", i % DEVICES, number,
			 i);
}

static void cast(bool supervised)
{
	world = shared_memory(sizeof(*world));
	kinds = shared_memory(MAX_KINDS * sizeof(*kinds));
	players = shared_memory(ACTORS * sizeof(*players));
	add_kinds(SUPERVISOR, (const struct action[]){ { .name = "kill a client" }, { NULL } });
	add_kinds(CLIENT, file_actions);
	add_kinds(CLIENT, tool_actions);
	add_kinds(CLIENT, gpu_actions);
	add_kinds(OPERATOR, operator_actions);
	add_kinds(GREMLIN, fault_actions);
	world->supervised = supervised;
	if (supervised)
		add_kinds(GREMLIN, crash_actions);

	players[CLIENTS] = (struct player){ { .name = "operator" }, .role = OPERATOR };
	players[CLIENTS + 1] = (struct player){ { .name = "gremlin" }, .role = GREMLIN };
	supervisor.random = seed;
	for (unsigned int i = 0; i < ACTORS; i++) {
		players[i].actor.uid = getuid();
		players[i].actor.doing = "its start";
		players[i].actor.random = th_random(&supervisor.random);
		if (i < CLIENTS)
			cast_client(&players[i].actor, i);
	}
}

/* Return: the counters of the clients' driver, which is loaded now: users may not reach it. */
static struct gm_emu_control *prepare_clients(void)
{
	const char *path = th_format("%s/client.control", th_scratch());
	struct gm_emu_control *control = gm_emu_control_open(path);
	char driver[PATH_MAX];
	struct gpumem *client;

	ASSERT_TRUE(control);
	ASSERT_OK(chmod(path, 0666));
	ASSERT_OK(setenv("GPUMEM_EMU_CONTROL", path, 1));
	ASSERT_EQ(0, gpumem_open(".", &client));
	ASSERT_OK(gpumem_driver_path(client, driver, sizeof(driver)));
	gpumem_close(client);
	ASSERT_TRUE(dlopen(driver, RTLD_NOW));
	return control;
}

/* The clients' files come to about twice the devices, and at times fill staging too. */
static void start_daemon(void)
{
	world->emu = mount_emulator(&mount);
	ASSERT_OK(setenv("GPUMEM_EMU_GRANULARITY", th_format("%jd", (intmax_t)GRANULE), 1));
	mount_start(
		&mount,
		th_format("emu_devices=%d,emu_memory=%jd,size=%jd,headroom=1M,swap=24M,linger=1,"
			  "user_size=90%%,wait=0.02,threads=%d,%s%s",
			  DEVICES, (intmax_t)DEVICE_LIMIT * 2, (intmax_t)DEVICE_LIMIT, WORKERS,
			  world->supervised ? "supervise,max_crashes=1000000," : "",
			  getenv("SOAK_OPTIONS") ?: ""));
}

static void report(void)
{
	printf("# %-24s %10s %10s\n", "action", "tried", "done");
	for (const struct kind *kind = kinds; kind->action.name; kind++) {
		printf("# %-24s %10" PRIu64 " %10" PRIu64 "\n", kind->action.name,
		       (uint64_t)kind->tried, (uint64_t)kind->done);
		EXPECT_LT(0, kind->done) TH_LOG("\"%s\" was never done", kind->action.name);
	}
	for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
		printf("# %-24s %21" PRIu64 "\n", counters[i], counted(i));
		EXPECT_LT(0, counted(i));
	}
	printf("# %-24s %21" PRIu64 "\n", "driver calls failed", (uint64_t)mount.emu->injected);
	if (world->supervised)
		printf("# %-24s %21" PRIu64 "\n", "writes lost, with EIO",
		       (uint64_t)world->lost_writes);
	printf("# %-24s %21" PRIu64 "\n", "bytes checked", (uint64_t)world->checked_bytes);
}

static void soak(bool supervised)
{
	struct gm_emu_control *clients;
	struct footprint before;

	umask(022);
	cast(supervised);
	start_daemon();
	clients = prepare_clients();
	printf("# %" PRIu64 " s, seed %" PRIu64 ", %d clients as %d users\n", seconds, seed,
	       CLIENTS, getuid() ? 1 : USERS);
	before = footprint_at_start(&mount);
	footprint_print("at the start:", before);

	play_for((double)seconds);
	report();
	/* Or a long run would print the first reading that is within the bound, not the last. */
	if (seconds > DEFAULT_SECONDS)
		sleep(TRIM_SECONDS);
	footprint_expect(&mount, before);
	EXPECT_EQ(0, clients->violations);
	/* The core and the emulator both audit themselves as the daemon exits. */
	mount_stop(&mount);
	if (!supervised)
		EXPECT_EQ(0, mount.emu->registrations + mount.emu->streams + mount.emu->events);
}

static void soak_plainly(void)
{
	soak(false);
}

static void soak_with_crashes(void)
{
	soak(true);
}

static void read_setting(const char *name, uint64_t most, uint64_t *value)
{
	const char *text = getenv(name);
	char *end;

	if (!text || !*text)
		return;
	errno = 0;
	*value = strtoull(text, &end, 10);
	if (errno || *end || *text == '-' || *value > most)
		errx(2, "%s=%s: it takes a number from 0 to %" PRIu64, name, text, most);
}

int main(int argc, char **argv)
{
	static struct th_case tests[] = { { .name = "soak", .body = soak_plainly },
					  { .name = "crashes", .body = soak_with_crashes } };

	read_setting("SOAK_SECONDS", 1000000, &seconds);
	read_setting("SOAK_SEED", UINT64_MAX, &seed);
	for (size_t i = 0; i < ARRAY_SIZE(tests); i++) {
		tests[i].seconds = (unsigned int)seconds + OVERTIME_SECONDS + 2 * STALL_SECONDS;
		th_add_case(&tests[i]);
	}
	return th_main(argc, argv);
}
