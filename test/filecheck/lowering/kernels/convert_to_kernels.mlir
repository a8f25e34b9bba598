// RUN: itc-opt %s --convert-to-kernels="target=avx2 threads=3" | itc-opt | filecheck %s --check-prefix=AVX2
// RUN: itc-opt %s --convert-to-kernels="target=neon threads=1" --convert-to-kernels | filecheck %s --check-prefix=NEON

func.func @main(%x: tensor<2x64xf32> {itc.name = "pixels"}) -> tensor<2x64xf32> {
  %y = itc.relu %x : tensor<2x64xf32>
  func.return %y : tensor<2x64xf32>
}

// AVX2:      kernel.target = "avx2", kernel.threads = 3
// AVX2:      func.func @main(%pixels: memref<2x64xf32>
// AVX2-NEXT:   %[[OUT:.*_out]] = memref.alloc() : memref<2x64xf32>
// AVX2-NEXT:   kernel.launch @[[KERNEL:.*]] tasks 1(%pixels, %[[OUT]])
// AVX2:      func.func private @[[KERNEL]](%task: index, %input: memref<128xf32>, %output: memref<128xf32>)
// AVX2:        vector.load %input{{.*}} vector<8xf32>
// AVX2:        vector.store %{{.*}}, %output

// A module that is at the loop stage already stays as it is.
// NEON: kernel.target = "neon", kernel.threads = 1
// NEON: vector.load %input{{.*}} vector<4xf32>
