#ifndef LOGITKIT_EXPORT_H_
#define LOGITKIT_EXPORT_H_

/* Marks the public interface. Everything else is hidden from the shared library's users. */
#define LOGITKIT_API __attribute__((visibility("default")))

#endif /* LOGITKIT_EXPORT_H_ */
