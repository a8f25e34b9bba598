// RUN: itc-opt %s --recognize-patterns | filecheck %s

// CHECK-LABEL: @added_mask(
// CHECK-NEXT: itc.attention %q, %k, %v, %m scale 0.5 nan_if_blind
// CHECK-NEXT: func.return
func.func @added_mask(%q: tensor<1x2x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>, %m: tensor<3xf32>) -> tensor<1x2x3x4xf32> {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x2x3x4xf32>) -> tensor<1x2x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x2x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.add %m, %3 : (tensor<3xf32>, tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.softmax %4 axis 3 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %6 = itc.matmul %5, %v : (tensor<1x2x3x3xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %6 : tensor<1x2x3x4xf32>
}

// CHECK-LABEL: @bias_and_mask(
// CHECK-NEXT: itc.add %b, %m
// CHECK-NEXT: itc.attention
// CHECK: func.return
func.func @bias_and_mask(%q: tensor<1x2x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>, %b: tensor<2x3x3xf32>, %m: tensor<3xf32>) -> tensor<1x2x3x4xf32> {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x2x3x4xf32>) -> tensor<1x2x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x2x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.add %3, %b : (tensor<1x2x3x3xf32>, tensor<2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.add %4, %m : (tensor<1x2x3x3xf32>, tensor<3xf32>) -> tensor<1x2x3x3xf32>
  %6 = itc.softmax %5 axis 3 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.matmul %6, %v : (tensor<1x2x3x3xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %7 : tensor<1x2x3x4xf32>
}

// CHECK-LABEL: @filled_with_minus_infinity(
// CHECK: itc.xor %m
// CHECK: itc.attention
// CHECK-NOT: itc.softmax
// CHECK: func.return
func.func @filled_with_minus_infinity(%q: tensor<2x3x4xf32>, %k: tensor<2x3x4xf32>, %v: tensor<2x3x4xf32>, %m: tensor<3x3xi1>) -> tensor<2x3x4xf32> {
  %0 = itc.constant dense<"0x000080FF"> : tensor<f32>
  %1 = itc.transpose %k [0, 2, 1] : (tensor<2x3x4xf32>) -> tensor<2x4x3xf32>
  %2 = itc.matmul %q, %1 : (tensor<2x3x4xf32>, tensor<2x4x3xf32>) -> tensor<2x3x3xf32>
  %3 = itc.constant dense<2.0> : tensor<f32>
  %4 = itc.div %2, %3 : (tensor<2x3x3xf32>, tensor<f32>) -> tensor<2x3x3xf32>
  %5 = itc.where %m, %0, %4 : (tensor<3x3xi1>, tensor<f32>, tensor<2x3x3xf32>) -> tensor<2x3x3xf32>
  %6 = itc.softmax %5 axis 2 : (tensor<2x3x3xf32>) -> tensor<2x3x3xf32>
  %7 = itc.matmul %6, %v : (tensor<2x3x3xf32>, tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  func.return %7 : tensor<2x3x4xf32>
}

// CHECK-LABEL: @one_key_head(
// CHECK-NEXT: itc.attention %q, %k, %v scale
// CHECK: func.return
func.func @one_key_head(%q: tensor<1x2x3x4xf32>, %k: tensor<1x1x3x4xf32>, %v: tensor<1x1x3x4xf32>) -> tensor<1x2x3x4xf32> {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x1x3x4xf32>) -> tensor<1x1x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x1x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.softmax %3 axis 3 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.matmul %4, %v : (tensor<1x2x3x3xf32>, tensor<1x1x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %5 : tensor<1x2x3x4xf32>
}

// CHECK-LABEL: @grouped_heads(
// CHECK-NEXT: itc.attention %q, %k, %v scale
// CHECK: func.return
func.func @grouped_heads(%q: tensor<1x4x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x4x3x4xf32> {
  %0 = itc.reshape %k : (tensor<1x2x3x4xf32>) -> tensor<1x2x1x3x4xf32>
  %1 = itc.broadcast %0 : (tensor<1x2x1x3x4xf32>) -> tensor<1x2x2x3x4xf32>
  %2 = itc.reshape %1 : (tensor<1x2x2x3x4xf32>) -> tensor<1x4x3x4xf32>
  %3 = itc.transpose %2 [0, 1, 3, 2] : (tensor<1x4x3x4xf32>) -> tensor<1x4x4x3xf32>
  %4 = itc.matmul %q, %3 : (tensor<1x4x3x4xf32>, tensor<1x4x4x3xf32>) -> tensor<1x4x3x3xf32>
  %5 = itc.constant dense<2.0> : tensor<f32>
  %6 = itc.div %4, %5 : (tensor<1x4x3x3xf32>, tensor<f32>) -> tensor<1x4x3x3xf32>
  %7 = itc.reshape %v : (tensor<1x2x3x4xf32>) -> tensor<1x2x1x3x4xf32>
  %8 = itc.broadcast %7 : (tensor<1x2x1x3x4xf32>) -> tensor<1x2x2x3x4xf32>
  %9 = itc.reshape %8 : (tensor<1x2x2x3x4xf32>) -> tensor<1x4x3x4xf32>
  %10 = itc.softmax %6 axis 3 : (tensor<1x4x3x3xf32>) -> tensor<1x4x3x3xf32>
  %11 = itc.matmul %10, %9 : (tensor<1x4x3x3xf32>, tensor<1x4x3x4xf32>) -> tensor<1x4x3x4xf32>
  func.return %11 : tensor<1x4x3x4xf32>
}

// CHECK-LABEL: @tiled_heads_are_not_groups(
// CHECK: itc.broadcast
// CHECK: itc.broadcast
// CHECK: func.return
func.func @tiled_heads_are_not_groups(%q: tensor<1x4x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x4x3x4xf32> {
  %0 = itc.reshape %k : (tensor<1x2x3x4xf32>) -> tensor<1x1x2x3x4xf32>
  %1 = itc.broadcast %0 : (tensor<1x1x2x3x4xf32>) -> tensor<1x2x2x3x4xf32>
  %2 = itc.reshape %1 : (tensor<1x2x2x3x4xf32>) -> tensor<1x4x3x4xf32>
  %3 = itc.reshape %v : (tensor<1x2x3x4xf32>) -> tensor<1x1x2x3x4xf32>
  %4 = itc.broadcast %3 : (tensor<1x1x2x3x4xf32>) -> tensor<1x2x2x3x4xf32>
  %5 = itc.reshape %4 : (tensor<1x2x2x3x4xf32>) -> tensor<1x4x3x4xf32>
  %6 = itc.attention %q, %2, %5 scale 1.0 : (tensor<1x4x3x4xf32>, tensor<1x4x3x4xf32>, tensor<1x4x3x4xf32>) -> tensor<1x4x3x4xf32>
  func.return %6 : tensor<1x4x3x4xf32>
}

// CHECK-LABEL: @finite_fill(
// CHECK-NOT: itc.attention
// CHECK: func.return
func.func @finite_fill(%q: tensor<1x2x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>, %m: tensor<3x3xi1>) -> tensor<1x2x3x4xf32> {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x2x3x4xf32>) -> tensor<1x2x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x2x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.constant dense<-1.0e+09> : tensor<f32>
  %5 = itc.where %m, %3, %4 : (tensor<3x3xi1>, tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %6 = itc.softmax %5 axis 3 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %7 = itc.matmul %6, %v : (tensor<1x2x3x3xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %7 : tensor<1x2x3x4xf32>
}

// CHECK-LABEL: @softmax_over_queries(
// CHECK-NOT: itc.attention
// CHECK: func.return
func.func @softmax_over_queries(%q: tensor<1x2x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32> {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x2x3x4xf32>) -> tensor<1x2x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x2x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.softmax %3 axis 2 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.matmul %4, %v : (tensor<1x2x3x3xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %5 : tensor<1x2x3x4xf32>
}

// CHECK-LABEL: @weights_are_returned(
// CHECK-NOT: itc.attention
// CHECK: func.return
func.func @weights_are_returned(%q: tensor<1x2x3x4xf32>, %k: tensor<1x2x3x4xf32>, %v: tensor<1x2x3x4xf32>) -> (tensor<1x2x3x4xf32>, tensor<1x2x3x3xf32>) {
  %0 = itc.transpose %k [0, 1, 3, 2] : (tensor<1x2x3x4xf32>) -> tensor<1x2x4x3xf32>
  %1 = itc.matmul %q, %0 : (tensor<1x2x3x4xf32>, tensor<1x2x4x3xf32>) -> tensor<1x2x3x3xf32>
  %2 = itc.constant dense<2.0> : tensor<f32>
  %3 = itc.div %1, %2 : (tensor<1x2x3x3xf32>, tensor<f32>) -> tensor<1x2x3x3xf32>
  %4 = itc.softmax %3 axis 3 : (tensor<1x2x3x3xf32>) -> tensor<1x2x3x3xf32>
  %5 = itc.matmul %4, %v : (tensor<1x2x3x3xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %5, %4 : tensor<1x2x3x4xf32>, tensor<1x2x3x3xf32>
}
