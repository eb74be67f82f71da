systemdunitdir = $(prefix)/lib/systemd/system
mountexampledir = $(docdir)/examples

sbin_SCRIPTS = mount-helpers/mount.ckptfs
systemdunit_DATA = mount-helpers/ckptfs@.service
dist_mountexample_DATA = mount-helpers/mnt-checkpoints.automount mount-helpers/mnt-checkpoints.mount

$(sbin_SCRIPTS) $(systemdunit_DATA): %: %.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && \
		sed -e 's|@bindir[@]|$(bindir)|' -e 's|@sysconfdir[@]|$(sysconfdir)|' $< >$@

EXTRA_DIST += mount-helpers/ckptfs@.service.in mount-helpers/mount.ckptfs.in
CLEANFILES += $(sbin_SCRIPTS) $(systemdunit_DATA)
