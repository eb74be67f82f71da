/* Turns the ioctls' arguments, of which nothing is trusted, into requests for the engine. */
#pragma once

#include <ckptfs/ioctl.h>

#include "plan/request.h"

/* Zero is the empty list. */
struct request_list {
	ARRAY(struct request) requests;
	ARRAY(struct ckptfs_ioc_buffer) buffers;
	uint64_t bytes; /* that the requests write */
};

/* Appends all of an ADD's requests, or none. */
int request_list_add(struct request_list *list, const struct catalog *catalog,
		     const struct ckptfs_ioc_add *add, struct ckptfs_error *err);
/* Appends the request of a LOAD on the file of that box, unless its range is empty. */
int request_list_load(struct request_list *list, const struct catalog *catalog,
		      const struct tensor *tensor, const struct box *box,
		      const struct ckptfs_ioc_load *load, struct ckptfs_error *err);
/* The requests as the engine takes them. They last as long as the list and the empty `owner`. */
int request_list_resolve(const struct request_list *list, struct catalog *owner,
			 const struct request **out, struct ckptfs_error *err);
/* Leaves it empty. */
void request_list_free(struct request_list *list);

/* The flags and reserved fields of a LOAD or RUN. */
int check_run_flags(uint32_t flags, const uint32_t reserved[7], struct ckptfs_error *err);
