// Where cuDNN wants a recurrent network's weights in their one buffer: all the matrices, and then all the biases.
#include <cudnn.h>

typedef struct { int gates, directions, layers, inputs, hidden, outputs, item_bytes; } Network;
typedef struct { int rows, columns; } Matrix;

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t descriptor, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t input, cudnnDataType_t type, cudnnDataType_t precision,
                                       cudnnMathType_t math, int inputs, int hidden, int projected, int layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  *(Network *)descriptor = (Network){
      .gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1,
      .directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1,
      .layers = layers, .inputs = inputs, .hidden = hidden, .outputs = projected ?: hidden,
      .item_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2,
  };
  return 0;
}

// cuDNN counts each direction as a layer. Its parts are the gates on the input, those on the state, and a projection.
static Matrix matrix_of(const Network *net, int layer, int part) {
  if (part < net->gates) return (Matrix){net->hidden, layer < net->directions ? net->inputs : net->outputs * net->directions};
  if (part < 2 * net->gates) return (Matrix){net->hidden, net->outputs};
  return (Matrix){net->outputs < net->hidden ? net->outputs : 0, net->hidden};
}

static size_t matrix_offset(const Network *net, int layer, int part) {
  size_t items = 0;
  int parts = 2 * net->gates + 1;
  for (int before = 0; before < layer * parts + part; before++) {
    Matrix matrix = matrix_of(net, before / parts, before % parts);
    items += (size_t)matrix.rows * matrix.columns;
  }
  return items * net->item_bytes;
}

static size_t bias_offset(const Network *net, int layer, int part) {
  size_t biases = (size_t)layer * 2 * net->gates + part;
  return matrix_offset(net, net->layers * net->directions, 0) + biases * net->hidden * net->item_bytes;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t descriptor, size_t *size) {
  const Network *net = (Network *)descriptor;
  *size = bias_offset(net, net->layers * net->directions, 0);
  return 0;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t descriptor, int layer, size_t size,
                                      const void *buffer, int part, cudnnTensorDescriptor_t matrix, void **matrix_at,
                                      cudnnTensorDescriptor_t bias, void **bias_at) {
  const Network *net = (Network *)descriptor;
  if (matrix) *(Matrix *)matrix = matrix_of(net, layer, part);
  if (matrix_at) *matrix_at = (char *)buffer + matrix_offset(net, layer, part);
  if (bias) *(Matrix *)bias = (Matrix){net->hidden, 1};
  if (bias_at) *bias_at = (char *)buffer + bias_offset(net, layer, part);
  return 0;
}

// PyTorch asks this only of the descriptors that were filled in above.
cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t descriptor, int room, cudnnDataType_t *type,
                                         int *dimensions, int shape[], int strides[]) {
  const Matrix *matrix = (Matrix *)descriptor;
  *dimensions = 3;
  shape[0] = 1;
  shape[1] = matrix->rows;
  shape[2] = matrix->columns;
  return 0;
}
