#include "store/net/memo.h"

#include <sys/queue.h>
#include <xxhash.h>

#include "base/table.h"

struct note {
	XXH128_hash_t key;
	TAILQ_ENTRY(note) link;
	uint64_t put_at;
	size_t len;
	char data[];
};

static const uint64_t limits[] = { 64 * MIB, 64 * MIB, UINT64_MAX };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct notes {
	struct table by_key;
	TAILQ_HEAD(, note) by_age;
	uint64_t bytes;
} memos[COUNT_OF(limits)];

static void hold(void)
{
	pthread_mutex_lock(&lock);
}

static void let_go(void)
{
	pthread_mutex_unlock(&lock);
}

static void start(void)
{
	for (size_t i = 0; i < COUNT_OF(memos); i++)
		TAILQ_INIT(&memos[i].by_age);
	pthread_atfork(hold, let_go, let_go);
}

pthread_mutex_t *memo_lock(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, start);
	return &lock;
}

static XXH128_hash_t key_of(const char *word, const char *name)
{
	return XXH3_128bits_withSeed(name, strlen(name), XXH3_64bits(word, strlen(word)));
}

static void forget(struct notes *notes, struct note *note)
{
	if (!note)
		return;
	table_remove(&notes->by_key, &note->key, sizeof(note->key));
	TAILQ_REMOVE(&notes->by_age, note, link);
	notes->bytes -= sizeof(*note) + note->len;
	free(note);
}

void memo_put(enum memo memo, const char *word, const char *name, const void *data, size_t len)
{
	XXH128_hash_t key = key_of(word, name);
	struct note *note = malloc(sizeof(*note) + len);
	struct notes *notes = &memos[memo];

	LOCKED(memo_lock());
	forget(notes, table_get(&notes->by_key, &key, sizeof(key)));
	if (note)
		*note = (struct note){ .key = key, .put_at = now_ns(), .len = len };
	if (!note || table_put(&notes->by_key, &note->key, sizeof(key), note)) {
		free(note);
		return;
	}
	if (len)
		memcpy(note->data, data, len);
	TAILQ_INSERT_TAIL(&notes->by_age, note, link);
	for (notes->bytes += sizeof(*note) + len; notes->bytes > limits[memo];)
		forget(notes, TAILQ_FIRST(&notes->by_age)); /* NOLINT(clang-analyzer-unix.Malloc) */
}

static const struct note *find(enum memo memo, const char *word, const char *name, uint64_t since)
{
	XXH128_hash_t key = key_of(word, name);
	const struct note *note = table_get(&memos[memo].by_key, &key, sizeof(key));

	return note && note->put_at >= since ? note : NULL;
}

uint64_t memo_get(enum memo memo, const char *word, const char *name, uint64_t since, void *data,
		  size_t len)
{
	LOCKED(memo_lock());
	const struct note *note = find(memo, word, name, since);

	if (note && len)
		memcpy(data, note->data, MIN(len, note->len));
	return note ? note->put_at : 0;
}

uint64_t memo_read(enum memo memo, const char *word, const char *name, uint64_t since,
		   struct buf *out)
{
	LOCKED(memo_lock());
	const struct note *note = find(memo, word, name, since);

	if (note)
		buf_add(out, note->data, note->len);
	return note && !out->failed ? note->put_at : 0;
}
