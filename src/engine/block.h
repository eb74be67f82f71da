/* A block on its way: what its copies need, and the steps that all ways of carrying it share. */
#pragma once

#include "engine/chain.h"
#include "engine/upload.h"
#include "plan/plan.h"
#include "sink/host.h"

/* One thread of a transfer. */
struct worker {
	const struct transfer *transfer;
	transfer_fn *run; /* for the tensors of a delta's base */
	const struct plan *plan;
	struct io *io;
	struct haul *haul; /* that its unit is in, or NULL */
	struct uploader uploader;
	struct tally tally; /* not yet added to the transfer's */
};

static inline struct chain_reader worker_chain_reader(const struct worker *worker)
{
	return (struct chain_reader){ worker->run, worker->transfer, worker->io, worker->haul };
}

struct block {
	struct worker *worker;
	const struct unit *unit;
	struct block_id id;
	uint64_t base, size; /* in the store: the whole block, or a strip of it */
	struct ckptfs_error *err;
	/* What block_survey() finds. */
	struct pages pages;
	uint64_t copies, bytes, uploaded;
	uint64_t untouched;		    /* bytes that can go to a GPU straight from the slot */
	const struct request *first, *last; /* that the copies serve, in the order of the store */
	bool serves_several;
	struct gpu *gpu; /* one of those that they write to */
	/* True of every copy: it has rows; plain reads could do it; one cuFileRead could. */
	bool has_rows, can_scatter, can_use_cufile;
	/* Likewise: no cell spans two frames; a kernel of one and the same GPU could do it. */
	bool is_aligned, can_use_kernel;
	bool has_gaps; /* some copy would take a read for each row */
	/* Of a plain store's pages, those that the page cache lacks; once `probed`. */
	struct pages cold;
	bool probed;
	struct slot *slot;
};

void block_survey(struct block *block);
/* Visits its copies, with the block as `arg`. */
int block_copies(struct block *block,
		 int (*visit)(void *arg, const struct request *request, struct copy *copy));

int block_open(const struct block *block);
/* Opens its file, and finds which of `pages` are cold. */
int block_probe(struct block *block, const struct pages *pages);
bool block_bypasses_page_cache(const struct block *block);
/* Reads or decodes `pages` into the slot. May add others to them, but no `valid` ones. */
int block_fill(struct block *block, struct pages *pages, const struct pages *valid);
/* Ends its reading. A change of the file is the better explanation of any failure. */
int block_checked(const struct block *block, int rc);
/* host_decode() or, without a `frame`, host_copy(). -ERANGE if the catalog refuses an overflow. */
int block_copy_to_host(const struct block *block, const struct tensor *tensor, struct copy *copy,
		       const struct frame *frame, struct host_frame *decoded);
/* Carries out its copies from the slot, of which those to a GPU go through `upload`. */
int block_deliver(struct block *block, upload_fn *upload);

int block_numa_node(const struct block *block);
/* A block that gives a file read little, as in a transposed chunk, will be read again. */
bool block_gives_little(const struct block *block, const struct pages *read);
