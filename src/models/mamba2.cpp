#include "models/architectures.h"
#include "models/recurrent.h"

namespace millrace::models {

Tensor mamba2(const Network& network) {
    Tensor x = network.embed();
    for (int index = 0; index < network.model.layers; index++) {
        const Layer layer = network.layer(index);
        x = layer.narrow(x + mamba_mixer(layer, layer.rms_norm("attn_norm", x)));
    }
    return network.output().rms_norm("output_norm", x);
}

}  // namespace millrace::models
