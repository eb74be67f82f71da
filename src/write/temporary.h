/* The hidden names of unfinished outputs. What can fail gives -1 and sets errno. */
#pragma once

#define TEMP_PREFIX ".ckptfs-tmp-"

struct temp_name {
	char text[80];
};

int temp_name_new(int folder_fd, struct temp_name *name);

/* Gives a file or folder its final name, in the same folder. */
int temp_move(int folder_fd, const char *from, const char *to);

/* Where a folder cannot appear at once, its files do so in the order of this number. */
int temp_turn(const char *name);

/* With all that is in it. */
void temp_remove(int folder_fd, const char *name);

/* Removes what writers that are dead have left in a folder. */
void temp_sweep(int folder_fd);
