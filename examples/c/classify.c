/* Classifies one image with no Python in the process. The Makefile beside it builds it.
 *
 * usage: classify IMAGE, where IMAGE holds the input tensor as raw float32 values
 */
#include <stdio.h>
#include <time.h>

#include "resnet.h"

enum { PIXELS = ITC_RESNET_INPUT_0_ELEMENTS, CLASSES = ITC_RESNET_OUTPUT_0_ELEMENTS, RUNS = 10 };

static float image[PIXELS], logits[CLASSES];

static int read_image(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return 0;
    int fits = fread(image, sizeof *image, PIXELS, file) == PIXELS && fgetc(file) == EOF;
    fclose(file);
    return fits;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 2 || !read_image(argv[1])) {
        fprintf(stderr, "usage: classify IMAGE, a file of %d float32 values\n", PIXELS);
        return 2;
    }
    itc_resnet_model *model;
    int error = itc_resnet_create(0, &model);
    double fastest = 1e9;
    for (int run = 0; run < RUNS && !error; run++) {
        double start = seconds();
        error = itc_resnet_run(model, image, logits);
        double elapsed = seconds() - start;
        if (elapsed < fastest) fastest = elapsed;
    }
    itc_resnet_destroy(model);
    if (error) {
        fprintf(stderr, "error: %s\n", itc_resnet_error_message(error));
        return 1;
    }
    int best = 0;
    for (int candidate = 1; candidate < CLASSES; candidate++)
        if (logits[candidate] > logits[best]) best = candidate;
    printf("class %d, logit %.4f, in %.2f ms\n", best, logits[best], 1e3 * fastest);
    return 0;
}
