/*
 * https:// and http://. A URL's password and query are secrets, and are no part of its path. A
 * query may also choose the file, so the path has its number instead: https://query-1@host/file.
 */
#pragma once

#include "store/net/service.h"

extern const struct service service_https, service_http;
