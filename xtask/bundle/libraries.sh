# Sourced before a program that links candle. It needs cuBLAS, cuRAND and CUDA's runtime, which are too large to carry,
# so this adds the folders of a toolkit, and of the pip packages that PyTorch brings, after those of the caller.
pip_folders() {
    python3 -c '
import pathlib, nvidia
print(*(folder for root in nvidia.__path__ for folder in pathlib.Path(root).glob("*/lib")), sep=":")' 2>/dev/null
}
for folders in "${CUDA_HOME:-/usr/local/cuda}/lib64" "$(pip_folders || true)"; do
    [ -z "$folders" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folders"
done
