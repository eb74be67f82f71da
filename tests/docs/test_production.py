"""production.md, in a mount namespace with a copy of /etc and an empty /mnt."""

import re
import shutil

import pytest
from mount.kit import in_namespace, needs_root
from support import CKPTFS, ROOT, corpus_case

MACHINE = """
cp -a /etc etc; sed -i /^ckptfs:/d etc/passwd etc/group; rm -f etc/shadow etc/gshadow
mount --bind etc /etc
mount -t tmpfs -o mode=755 none /mnt
mkdir -p /mnt/data/checkpoints; cp -r step1 /mnt/data/checkpoints; chmod -R a+rX /mnt/data
trap 'umount -l /mnt/ckptfs/store || true' EXIT
"""
READ_AS_NOBODY = """
setpriv --reuid=65534 --regid=65534 --clear-groups sha256sum '/mnt/ckptfs/store/step1/tensors/{}'
umount /mnt/ckptfs/store
"""


def systemctl():
    """A shell function that starts ckptfs@NAME as its unit says."""
    unit = (ROOT / "mount-helpers/ckptfs@.service.in").read_text()
    unit = unit.replace("@bindir@", str(CKPTFS.parent)).replace("@sysconfdir@", "/etc")
    fields = dict(re.findall(r"^(\w+)=(.*)", unit.replace("%i", "${3#ckptfs@}"), re.M))
    return f"""systemctl() {{
        test "$1 $2" = 'enable --now'; . {fields["EnvironmentFile"]}; {fields["ExecStart"]}
    }}\n"""


@needs_root
@pytest.mark.page("docs/production.md")
def test_production(page, helper):
    page.omit("docker run", because="the tests have no container runtime")
    page.replace("/data", "/mnt/data")
    source, expected = corpus_case("dcp_single")
    shutil.copytree(source, "step1")
    name, tensor = next(iter(expected["tensors"].items()))
    (page.folder / "fstab").write_text(page.take("x-systemd").text)

    script = MACHINE + systemctl() + page.take("useradd").text + page.take("systemctl").text
    script += READ_AS_NOBODY.format(name)
    script += f"mount --bind {helper.parent} /sbin/; mount -a -T fstab"
    script += READ_AS_NOBODY.format(name)
    assert in_namespace(script).split()[::2] == [tensor["sha256"]] * 2
