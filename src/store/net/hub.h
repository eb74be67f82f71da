/*
 * hf://ORG/NAME[@REVISION][/PATH], with the settings of huggingface_hub. An absolute one has a
 * commit for its revision, so all that is read through it belongs together.
 */
#pragma once

#include "store/net/service.h"

extern const struct service service_hub;

/* For the fuzzer too. */
int hub_parse_page(const struct http_reply *reply, struct buf *next, struct objects *found,
		   struct ckptfs_error *err);
