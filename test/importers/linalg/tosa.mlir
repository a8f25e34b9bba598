func.func @broadcast(%a: tensor<?x4xf32>, %b: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %0 = tosa.sub %a, %b : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

!image = tensor<?x6x6x2xf32>
func.func @residual(%x: !image, %w: tensor<2x3x3x2xf32>, %b: tensor<2xf32>) -> !image {
  %z = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %0 = tosa.conv2d %x, %w, %b, %z, %z {acc_type = f32, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>}
    : (!image, tensor<2x3x3x2xf32>, tensor<2xf32>, tensor<1xf32>, tensor<1xf32>) -> !image
  %1 = tosa.add %0, %x : (!image, !image) -> !image
  %2 = tosa.clamp %1 {min_val = 0.0 : f32, max_val = 6.0 : f32} : (!image) -> !image
  return %2 : !image
}

// -----

func.func @quantized_conv(%x: tensor<?x6x6x2xi8>, %w: tensor<3x3x3x2xi8>, %b: tensor<3xi32>) -> tensor<?x6x6x3xi8> {
  %zx = "tosa.const"() {values = dense<-3> : tensor<1xi8>} : () -> tensor<1xi8>
  %zw = "tosa.const"() {values = dense<2> : tensor<1xi8>} : () -> tensor<1xi8>
  %0 = tosa.conv2d %x, %w, %b, %zx, %zw {acc_type = i32, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>, dilation = array<i64: 1, 1>}
    : (tensor<?x6x6x2xi8>, tensor<3x3x3x2xi8>, tensor<3xi32>, tensor<1xi8>, tensor<1xi8>) -> tensor<?x6x6x3xi32>
  %m = "tosa.const"() {values = dense<1273741824> : tensor<1xi32>} : () -> tensor<1xi32>
  %s = "tosa.const"() {values = dense<39> : tensor<1xi8>} : () -> tensor<1xi8>
  %z = "tosa.const"() {values = dense<0> : tensor<1xi32>} : () -> tensor<1xi32>
  %1 = tosa.rescale %0, %m, %s, %z, %zx {scale32 = true, rounding_mode = DOUBLE_ROUND, per_channel = false, input_unsigned = false, output_unsigned = false}
    : (tensor<?x6x6x3xi32>, tensor<1xi32>, tensor<1xi8>, tensor<1xi32>, tensor<1xi8>) -> tensor<?x6x6x3xi8>
  return %1 : tensor<?x6x6x3xi8>
}

// -----

func.func @quantized_matmul(%a: tensor<2x3x5xi8>, %b: tensor<2x5x4xi8>) -> tensor<2x3x4xi32> {
  %za = "tosa.const"() {values = dense<7> : tensor<1xi8>} : () -> tensor<1xi8>
  %zb = "tosa.const"() {values = dense<-1> : tensor<1xi8>} : () -> tensor<1xi8>
  %0 = tosa.matmul %a, %b, %za, %zb : (tensor<2x3x5xi8>, tensor<2x5x4xi8>, tensor<1xi8>, tensor<1xi8>) -> tensor<2x3x4xi32>
  return %0 : tensor<2x3x4xi32>
}

// -----

func.func @depthwise(%x: tensor<?x7x7x3xf32>, %w: tensor<3x3x3x2xf32>, %b: tensor<6xf32>) -> tensor<?x3x3x6xf32> {
  %z = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %0 = tosa.depthwise_conv2d %x, %w, %b, %z, %z {acc_type = f32, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>, dilation = array<i64: 1, 1>}
    : (tensor<?x7x7x3xf32>, tensor<3x3x3x2xf32>, tensor<6xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x3x3x6xf32>
  return %0 : tensor<?x3x3x6xf32>
}

// -----

func.func @pools(%x: tensor<?x5x4x3xf32>) -> tensor<?x5x4x3xf32> {
  %z = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %0 = tosa.max_pool2d %x {kernel = array<i64: 3, 3>, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>}
    : (tensor<?x5x4x3xf32>) -> tensor<?x5x4x3xf32>
  %1 = tosa.avg_pool2d %0, %z, %z {acc_type = f32, kernel = array<i64: 3, 3>, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>}
    : (tensor<?x5x4x3xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x5x4x3xf32>
  return %1 : tensor<?x5x4x3xf32>
}

// -----

func.func @softmax(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
  %0 = tosa.reduce_max %x {axis = 1 : i32} : (tensor<?x?xf32>) -> tensor<?x1xf32>
  %1 = tosa.sub %x, %0 : (tensor<?x?xf32>, tensor<?x1xf32>) -> tensor<?x?xf32>
  %2 = tosa.exp %1 : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %3 = tosa.reduce_sum %2 {axis = 1 : i32} : (tensor<?x?xf32>) -> tensor<?x1xf32>
  %4 = tosa.reciprocal %3 : (tensor<?x1xf32>) -> tensor<?x1xf32>
  %5 = tosa.mul %2, %4, %shift : (tensor<?x?xf32>, tensor<?x1xf32>, tensor<1xi8>) -> tensor<?x?xf32>
  return %5 : tensor<?x?xf32>
}

// -----

func.func @movement(%x: tensor<?x4xf32>) -> tensor<3x?xf32> {
  %shape = tosa.const_shape {values = dense<[-1, 2]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %widths = tosa.const_shape {values = dense<[1, 2, 1, 0]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %fill = "tosa.const"() {values = dense<0.5> : tensor<1xf32>} : () -> tensor<1xf32>
  %0 = tosa.reshape %x, %shape : (tensor<?x4xf32>, !tosa.shape<2>) -> tensor<?x2xf32>
  %1 = tosa.pad %0, %widths, %fill : (tensor<?x2xf32>, !tosa.shape<4>, tensor<1xf32>) -> tensor<?x3xf32>
  %2 = tosa.reverse %1 {axis = 0 : i32} : (tensor<?x3xf32>) -> tensor<?x3xf32>
  %3 = tosa.concat %1, %2 {axis = 0 : i32} : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
  %4 = tosa.transpose %3 {perms = array<i32: 1, 0>} : (tensor<?x3xf32>) -> tensor<3x?xf32>
  return %4 : tensor<3x?xf32>
}

// -----

func.func @lookup(%x: tensor<2x4x5xf32>, %rows: tensor<2x3xi32>) -> tensor<2x3xi32> {
  %0 = tosa.gather %x, %rows : (tensor<2x4x5xf32>, tensor<2x3xi32>) -> tensor<2x3x5xf32>
  %1 = tosa.argmax %0 {axis = 2 : i32} : (tensor<2x3x5xf32>) -> tensor<2x3xi32>
  %2 = tosa.clz %1 : (tensor<2x3xi32>) -> tensor<2x3xi32>
  return %2 : tensor<2x3xi32>
}

// -----

func.func @scatter(%x: tensor<1x4x2xf32>, %rows: tensor<1x3xi32>, %new: tensor<1x3x2xf32>) -> tensor<1x4x2xf32> {
  %0 = tosa.scatter %x, %rows, %new : (tensor<1x4x2xf32>, tensor<1x3xi32>, tensor<1x3x2xf32>) -> tensor<1x4x2xf32>
  return %0 : tensor<1x4x2xf32>
}

// -----

func.func @resize(%x: tensor<1x3x4x2xf32>) -> tensor<1x5x7x2xf32> {
  %scale = tosa.const_shape {values = dense<[2, 1, 2, 1]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %zero = tosa.const_shape {values = dense<0> : tensor<2xindex>} : () -> !tosa.shape<2>
  %0 = tosa.resize %x, %scale, %zero, %zero {mode = BILINEAR}
    : (tensor<1x3x4x2xf32>, !tosa.shape<4>, !tosa.shape<2>, !tosa.shape<2>) -> tensor<1x5x7x2xf32>
  return %0 : tensor<1x5x7x2xf32>
}
