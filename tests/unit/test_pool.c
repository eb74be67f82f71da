/* What the cache keeps and evicts, and how the workers share themselves out. */
#include "base/gate.h"
#include "engine/engine.h"
#include "unit.h"

#define SLOTS 16

static struct ckptfs_error err;

/* Wants the first page of a block, and tells whether it was there. */
static bool hits(struct pool *pool, uint64_t owner, uint64_t block, enum keep keep)
{
	struct pages pages = { { 1 } }, valid;
	struct slot *slot = pool_take_block(pool, &(struct block_id){ owner, block, owner }, -1,
					    &pages, &valid);
	bool hit = !pages_bytes(&pages);

	if (hit) {
		ck_assert_int_eq(*slot_data(slot), owner * 100 + block);
	} else {
		*slot_data(slot) = (uint8_t)(owner * 100 + block);
		pool_filled(pool, slot, &pages);
	}
	ck_assert_int_eq(pool_keep(pool, slot, keep), 0);
	pool_release(pool, slot);
	ck_assert_uint_le(pool_status(pool, 0).cached, SLOTS * SLOT_SIZE);
	return hit;
}

static int sweep(struct pool *pool, uint64_t owner, uint64_t blocks, enum keep keep)
{
	int count = 0;

	for (uint64_t block = 0; block < blocks; block++)
		count += hits(pool, owner, block, keep);
	return count;
}

START_TEST(a_checkpoint_larger_than_the_cache_does_not_thrash)
{
	struct pool *pool = pool_new(SLOTS * SLOT_SIZE, 4);

	ck_assert_int_eq(sweep(pool, 1, 3 * SLOTS, KEEP_CACHED), 0);
	ck_assert(hits(pool, 1, 3 * SLOTS - 2, KEEP_CACHED)); /* a rank just behind */
	ck_assert_int_eq(sweep(pool, 1, 3 * SLOTS, KEEP_CACHED),
			 SLOTS - SLOTS / POOL_PASSING_SHARE);
	/* The next checkpoint takes its place. */
	ck_assert_int_eq(sweep(pool, 2, SLOTS, KEEP_CACHED), 0);
	ck_assert_int_eq(sweep(pool, 2, SLOTS, KEEP_CACHED), SLOTS);
	pool_free(pool);
}
END_TEST

START_TEST(held_blocks_stay_until_evicted)
{
	struct pool *pool = pool_new(SLOTS * SLOT_SIZE, 4);

	sweep(pool, 1, SLOTS - 4, KEEP_HELD);
	sweep(pool, 2, 2 * SLOTS, KEEP_CACHED);
	pool_shrink(pool, now_ns(), 0);
	ck_assert_uint_eq(pool_status(pool, 0).mapped, (SLOTS - 4) * SLOT_SIZE);
	ck_assert_uint_eq(pool_status(pool, 2).cached, 0);
	ck_assert_int_eq(sweep(pool, 1, SLOTS - 4, KEEP_NOTHING), SLOTS - 4);
	pool_evict(pool, 1);
	ck_assert_uint_eq(pool_status(pool, 0).mapped, 0);
	ck_assert_int_eq(sweep(pool, 1, 4, KEEP_NOTHING), 0);
	ck_assert_int_eq(sweep(pool, 1, 4, KEEP_NOTHING), 0);
	pool_free(pool);
}
END_TEST

START_TEST(a_short_machine_gets_memory_back)
{
	struct pool *pool = pool_new(SLOTS * SLOT_SIZE, 4);

	sweep(pool, 1, 10, KEEP_CACHED);
	pool_shrink(pool, 0, 0);
	ck_assert_uint_eq(pool_status(pool, 0).mapped, 10 * SLOT_SIZE);
	pool_shrink(pool, 0, 3 * SLOT_SIZE);
	ck_assert_uint_eq(pool_status(pool, 0).mapped, 7 * SLOT_SIZE);
	pool_free(pool);
}
END_TEST

/* Else each block of a load would map, pin and unpin a slot. */
START_TEST(spares_of_another_node_make_way)
{
	struct pool *pool = pool_new(0, 2);
	struct slot *anywhere[] = { pool_borrow(pool, -1, SLOT_SIZE),
				    pool_borrow(pool, -1, SLOT_SIZE) },
		    *near;

	pool_release(pool, anywhere[0]);
	pool_release(pool, anywhere[1]);
	near = pool_borrow(pool, 0, SLOT_SIZE);
	*slot_data(near) = 7;
	pool_release(pool, near);
	ck_assert_uint_eq(pool_status(pool, 0).mapped, 2 * SLOT_SIZE);
	ck_assert_int_eq(*slot_data(pool_borrow(pool, 0, SLOT_SIZE)), 7);
	pool_free(pool);
}
END_TEST

struct stuck {
	struct job job;
	sem_t entered, released;
};

static bool get_stuck(struct job *job)
{
	struct stuck *stuck = (struct stuck *)job;

	sem_post(&stuck->entered);
	sem_wait(&stuck->released);
	sem_post(&stuck->released);
	return true;
}

static int meet(void *barrier, size_t index, struct ckptfs_error *unused)
{
	(void)index, (void)unused;
	pthread_barrier_wait(barrier);
	return 0;
}

START_TEST(a_stuck_job_leaves_the_next_its_share_of_threads)
{
	struct workers *workers = workers_new(4);
	struct stuck stuck = { .job = { .work = get_stuck, .width = 4 } };
	pthread_barrier_t pair;

	sem_init(&stuck.entered, 0, 0);
	sem_init(&stuck.released, 0, 0);
	pthread_barrier_init(&pair, NULL, 2);
	job_start(workers, &stuck.job);
	for (int i = 0; i < 4; i++)
		sem_wait(&stuck.entered);
	/* No step ends unless another thread is in one too. */
	assert_ok(workers_for(workers, 100, 4, meet, &pair, NULL, &err));
	sem_post(&stuck.released);
	job_finish(&stuck.job);
	workers_free(workers);
}
END_TEST

START_TEST(a_job_does_without_the_threads_that_it_spares)
{
	struct workers *workers = workers_new(4);
	struct stuck stuck = { .job = { .work = get_stuck, .width = 4, .spared = 1 } };

	sem_init(&stuck.entered, 0, 0);
	sem_init(&stuck.released, 0, 0);
	job_start(workers, &stuck.job);
	for (int i = 0; i < 3; i++)
		sem_wait(&stuck.entered);
	usleep(20000); /* a fourth would have come by now */
	ck_assert_uint_eq(stuck.job.active, 3);
	ck_assert(!job_is_crowded(&stuck.job));
	sem_post(&stuck.released);
	job_finish(&stuck.job);
	workers_free(workers);
}
END_TEST

struct crowd {
	struct job job;
	struct gate gate;
	_Atomic unsigned inside, most_inside, passages;
};

/* Goes on until the spare threads have come, and for some time with them. */
static bool pass_slowly(struct job *job)
{
	struct crowd *crowd = (struct crowd *)job;

	while (crowd->passages < 30) {
		THROUGH_GATE(&crowd->gate);
		unsigned inside = ++crowd->inside;

		if (inside > crowd->most_inside)
			crowd->most_inside = inside;
		usleep(6000);
		crowd->passages += job->active == 6;
		crowd->inside--;
	}
	return true;
}

START_TEST(slow_storage_brings_spare_threads_that_wait_at_the_gate)
{
	struct workers *workers = workers_new(4);
	struct crowd crowd = { .job = { .work = pass_slowly, .width = 4 } };

	gate_init(&crowd.gate, 4, &crowd.job);
	job_run(workers, &crowd.job);
	ck_assert_uint_eq(crowd.job.width, 6);
	ck_assert_uint_le(crowd.most_inside, 4);
	workers_free(workers);
}
END_TEST

static bool pass_slowly_once(struct job *job)
{
	struct crowd *crowd = (struct crowd *)job;

	if (crowd->passages++ == 0) {
		THROUGH_GATE(&crowd->gate);
		usleep(6000);
	}
	return true;
}

START_TEST(one_slow_request_brings_none)
{
	struct workers *workers = workers_new(4);
	struct crowd crowd = { .job = { .work = pass_slowly_once, .width = 4 } };

	gate_init(&crowd.gate, 4, &crowd.job);
	job_run(workers, &crowd.job);
	ck_assert_uint_eq(crowd.job.width, 4);
	workers_free(workers);
}
END_TEST

UNIT_SUITE(pool)
{
	tcase_add_test(tests, a_checkpoint_larger_than_the_cache_does_not_thrash);
	tcase_add_test(tests, held_blocks_stay_until_evicted);
	tcase_add_test(tests, a_short_machine_gets_memory_back);
	tcase_add_test(tests, spares_of_another_node_make_way);
	tcase_add_test(tests, a_stuck_job_leaves_the_next_its_share_of_threads);
	tcase_add_test(tests, a_job_does_without_the_threads_that_it_spares);
	tcase_add_test(tests, slow_storage_brings_spare_threads_that_wait_at_the_gate);
	tcase_add_test(tests, one_slow_request_brings_none);
}
