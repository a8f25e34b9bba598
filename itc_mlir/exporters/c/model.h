/* A model that ITC compiled for $target. Link its object file with -pthread -lm. */
#ifndef ${prefix}_h
#define ${prefix}_h

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef ITC_ERROR_CODES
#define ITC_ERROR_CODES
enum {
    $codes
    ITC_CHECK_FAILED = $first_check /* and above: a check in the model, such as of an index, failed */
};
#endif

$sizes

/* The working memory and threads of one call at a time. Instances share only the weights. */
typedef struct ${prefix}_model ${prefix}_model;

/* With 0 for threads, it uses the number that it was compiled for: $threads. */
int ${prefix}_create(int threads, ${prefix}_model **model);

/* Tensors are dense and row-major. An output must not overlap another tensor. */
int ${prefix}_run(${prefix}_model *model$parameters);
$shapes
/* Takes NULL too. Not to be called in a forked child on its parent's instance. */
void ${prefix}_destroy(${prefix}_model *model);

const char *${prefix}_error_message(int code);

/* Goes back to the state that the model was compiled with, if it keeps any. Not during a run. */
void ${prefix}_reset(${prefix}_model *model);

#ifdef __cplusplus
}
#endif

#endif
