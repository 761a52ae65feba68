"""Make NCCL take each process for a machine of its own, so that it lets ranks share one GPU.

It refuses two ranks whose host and bus are the same, and it tells hosts apart by NCCL_HOSTID.
"""

import os

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
