# Sourced before each program. NCCL, and the cuBLAS, cuRAND and runtime that candle links, are too large to carry. So this
# adds the folders of the pip packages that PyTorch brings, and of a toolkit, after those of the caller.
pip_folders() {
    python3 -c '
import pathlib, nvidia
print(*(folder for root in nvidia.__path__ for folder in pathlib.Path(root).glob("*/lib")), sep=":")' 2>/dev/null
}
for folders in "$(pip_folders || true)" "${CUDA_HOME:-/usr/local/cuda}/lib64"; do
    [ -z "$folders" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folders"
done
