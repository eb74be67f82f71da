/*
 * A block needs a little from each delta of its chain, and each of those reads costs a request to a
 * server, or the opening and checking of a file. So a *haul* has the changes of many units that
 * follow one another, and gets them in one read from each delta, which is one of its *levels*.
 *
 * A transfer's workers take turns in order: first one to fetch each level, and then one for each
 * unit. A turn waits only for earlier ones. What a haul lacks for any reason, such as a failure,
 * is left for the unit to read, and to report.
 */
#pragma once

#include "codec/rank.h"
#include "engine/order.h"

struct haul;
struct plan;
struct unit;

/* The hauls of one transfer. */
struct hauls {
	/* private */
	const struct transfer *transfer;
	const struct plan *plan;
	bool is_far;
	unsigned max_levels; /* at once */
	struct haul *newest;
	pthread_mutex_t lock; /* over the rest, and the hauls' counts */
	pthread_cond_t changed;
	unsigned levels; /* that hauls hold */
	SLIST_HEAD(, level) spare;
};

struct haul_turn {
	struct haul *haul; /* NULL if the unit is in none */
	bool fetches;	   /* call haul_fetch(), and leave the unit for a later turn */
	unsigned level;
};

void hauls_init(struct hauls *hauls, const struct transfer *transfer, const struct plan *plan,
		bool is_far);
void hauls_free(struct hauls *hauls);
/* How many turns to fetch may come before a unit, as far as the chain is open. */
unsigned hauls_count_levels(const struct hauls *hauls);

/* `next` is the plan's next unit. One thread calls at a time, and may wait for earlier turns. */
struct haul_turn hauls_take_turn(struct hauls *hauls, const struct unit *next);
void haul_end_turn(struct haul_turn *turn);

void haul_fetch(const struct haul_turn *turn, struct io *io);
/* The checked changes of one of its units' frames, or NULL. They last until the turn ends. */
const struct frame *haul_await(struct haul *haul, unsigned level, uint64_t number);
